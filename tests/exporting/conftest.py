from tests.graph.conftest import no_trace_logs  # noqa: F401
