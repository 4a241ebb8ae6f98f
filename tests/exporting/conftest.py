from tests.cli.helpers import cli  # noqa: F401
from tests.graph.conftest import no_trace_logs  # noqa: F401
