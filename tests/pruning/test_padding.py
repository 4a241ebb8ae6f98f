"""A padded batch counts as its sequences do when each is run alone."""

import copy

import pytest
import torch
from torch import nn

from sparta_tune import sparsify
from tests.pruning.models import same_weights

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:these layers stay dense", "ignore:prune passed over")

IDS, TARGETS = torch.randint(5, 50, (2, 4, 8), generator=torch.Generator().manual_seed(0))
RIGHT = torch.arange(8) < torch.tensor([8, 6, 2, 4])[:, None]
LEFT, OF_TARGETS = RIGHT.flip(1), RIGHT.flip(0)
SIZES = {
    16: "hidden_size d_model intermediate_size d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim "
    "word_embed_proj_dim moe_intermediate_size shared_expert_intermediate_size expert_capacity",
    8: "head_dim d_kv d_head num_mel_bins max_source_positions",
    2: "num_hidden_layers num_layers n_layer encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads num_key_value_heads num_heads n_head encoder_attention_heads "
    "decoder_attention_heads num_experts num_experts_per_tok num_local_experts "
    "num_sparse_encoder_layers num_sparse_decoder_layers bos_token_id eos_token_id",
    50: "vocab_size",
}


def build(kind, head="", **options):
    known = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in known}
    sizes |= {"pad_token_id": 1, "decoder_start_token_id": 2, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def each(ids, mask):
    return [row[keep][None] for row, keep in zip(ids, mask, strict=True)]


def masks(model, batches, **options):
    return sparsify.prune(copy.deepcopy(model), 0.5, "wanda", calibration=batches, **options)


def assert_alike(model, batch, alone, **options):
    found, expected = masks(model, [batch], **options), masks(model, alone, **options)
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize(
    ("kind", "mask", "options"),
    [
        ("bert", RIGHT, {"attn_implementation": "eager"}),
        ("deberta-v2", RIGHT, {}),  # zeroes its padding
        ("longformer", RIGHT, {"attention_window": 4}),  # puts the length first
        ("longformer", RIGHT, {"attention_window": 6}),  # adds padding of its own
        ("xlnet", LEFT, {}),
        ("llama", LEFT, {}),
        ("opt", LEFT, {}),  # flattens its tokens
        ("gpt_oss", RIGHT, {"num_local_experts": 4}),  # sorts them
        ("mamba", LEFT, {}),  # carries a state from the padding to the tokens
    ],
)
def test_a_text_model(kind, mask, options):
    batch = {"input_ids": IDS.where(mask, 1), "attention_mask": mask.long()}
    assert_alike(build(kind, **options), batch, each(IDS, mask))


@pytest.mark.parametrize(
    "form",
    [
        lambda ids, mask: {"input_ids": ids, "attention_mask": mask.float()},
        lambda ids, mask: {"input_ids": ids, "attention_mask": mask[:, None, None].expand(4, 1, 8, 8)},
        lambda ids, mask: torch.inference_mode()(lambda model: model(ids, mask)),
    ],
    ids=["floats", "four axes", "inference mode"],
)
def test_other_forms_of_a_mask(form):
    assert_alike(build("bert"), form(IDS, RIGHT), each(IDS, RIGHT))


def test_features_in_a_dict():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.head = build("bert"), nn.Linear(16, 16)

        def forward(self, features):
            tokens, mask = self.bert.forward(**features)[0], features["attention_mask"][..., None]
            return self.head((tokens * mask).sum(1) / mask.sum(1))

    alone = [[{"input_ids": ids, "attention_mask": torch.ones_like(ids)}] for ids in each(IDS, RIGHT)]
    assert_alike(Wrapper(), [{"input_ids": IDS, "attention_mask": RIGHT.long()}], alone)


def with_targets(how):
    """The padded targets, and each alone."""
    labels, alone = TARGETS.where(OF_TARGETS, -100), each(TARGETS, OF_TARGETS)
    if how == "labels":
        return {"labels": labels}, [{"labels": row} for row in alone]
    if how == "mask":
        given = {"decoder_attention_mask": OF_TARGETS.long()}
    else:
        given = {"labels": labels.index_fill(1, torch.tensor(0), -100)}
    return {"decoder_input_ids": TARGETS} | given, [{"decoder_input_ids": row} for row in alone]


@pytest.mark.parametrize("how", ["mask", "labels", "labels after a prompt"])
@pytest.mark.parametrize("kind", ["t5", "mbart", "switch_transformers", "whisper"])
def test_an_encoder_decoder_whose_two_sides_have_one_shape(kind, how):
    if kind == "whisper":  # its encoder attends to every frame, whatever the mask says
        model, frames = build(kind, "ForSpeechSeq2Seq"), torch.randn(4, 8, 16)
        batch = {"input_features": frames, "attention_mask": RIGHT.repeat_interleave(2, 1)}
        sources = [{"input_features": row[None]} for row in frames]
    else:
        model, batch = build(kind, "ForSeq2SeqLM"), {"input_ids": IDS, "attention_mask": RIGHT.long()}
        sources = [{"input_ids": row} for row in each(IDS, RIGHT)]
    targets, alone = with_targets(how)
    assert_alike(model, batch | targets, [a | b for a, b in zip(sources, alone, strict=True)])


def test_labels_pad_the_end_of_a_causal_models_input_and_never_its_prompt():
    labels = IDS.where(RIGHT & (torch.arange(8) > 0), -100)
    for mask in ({}, {"attention_mask": torch.ones_like(IDS)}):
        inputs = {"input_ids": IDS, "labels": labels} | mask
        assert_alike(build("llama", "ForCausalLM"), inputs, each(IDS, RIGHT))


def test_the_labels_of_a_wrapped_encoder_decoder_do_not_hide_its_source():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
    model, (targets, alone) = peft.get_peft_model(build("t5", "ForSeq2SeqLM"), config), with_targets("labels")
    alone = [{"input_ids": ids[None]} | labels for ids, labels in zip(IDS, alone, strict=True)]
    assert_alike(model, {"input_ids": IDS} | targets, alone)


def test_the_labels_of_a_masked_language_model_hide_nothing():
    assert_alike(build("bert", "ForMaskedLM"), {"input_ids": IDS, "labels": IDS.where(RIGHT, -100)}, [IDS])


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.text = nn.Embedding(50, 16), nn.Conv1d(16, 16, 1)
        self.image, self.both = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, patches, input_ids, attention_mask=None):
        return self.both(torch.cat([self.image(patches), self.text(self.words(input_ids).mT).mT], 1))


def test_a_mask_covers_only_its_own_tokens_and_convolutions_follow_it():
    patches = torch.randn(4, 8, 16)
    alone = list(zip(patches[:, None], each(IDS, RIGHT), strict=True))
    assert_alike(TwoTowers(), (patches, IDS, RIGHT), alone, types=(nn.Linear, nn.Conv1d))


def test_padding_that_leaks_into_the_tokens_does_not_hide_them():
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.layer = nn.Conv1d(16, 16, 5, padding=2), nn.Linear(16, 16)

        def inner(self, x):
            return x + self.mix(x.mT).mT

        def forward(self, x, attention_mask):
            return self.layer(self.inner(x))

    model, x = Leaky(), torch.randn(4, 8, 16)
    assert torch.equal(masks(model, [(x, RIGHT)])["layer"], masks(model.layer, [model.inner(x)[RIGHT]])[""])


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_keys_and_values_of_torchs_cross_attention():
    model, (source, target) = nn.Transformer(16, 2, 1, 1, 16), torch.randn(2, 4, 8, 16)
    batch = {"src": source.transpose(0, 1), "tgt": target.transpose(0, 1)}
    batch |= {f"{side}_key_padding_mask": ~RIGHT for side in ("src", "memory")}
    alone = [(a[0], b[0]) for a, b in zip(each(source, RIGHT), each(target, OF_TARGETS), strict=True)]
    assert_alike(model, batch | {"tgt_key_padding_mask": ~OF_TARGETS}, alone)


def first_loss(teacher, model, batch):
    return sparsify.recover(copy.deepcopy(model), teacher, [batch], time_budget=0).loss_before


@pytest.mark.parametrize("how", ["mask", "labels"])
def test_recover_judges_an_encoder_decoder_on_its_real_targets(how):
    model = copy.deepcopy(teacher := build("t5", "ForSeq2SeqLM"))
    sparsify.prune(model, 0.5)
    batch = {"input_ids": IDS, "attention_mask": RIGHT.long()} | with_targets(how)[0]
    ours, theirs = (m(**batch).logits[OF_TARGETS].log_softmax(-1) for m in (model, teacher))
    expected = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    assert first_loss(teacher, model, batch) == pytest.approx(expected, rel=1e-4)


def test_recover_judges_an_output_that_is_pooled_at_a_padded_place():
    model = copy.deepcopy(teacher := build("bert", "ForSequenceClassification", initializer_range=0.5))
    sparsify.prune(model, 0.5)
    batch = {"input_ids": IDS[1:], "attention_mask": LEFT[1:].long()}
    ours, theirs = (m(**batch).logits.log_softmax(-1) for m in (model, teacher))
    expected = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    assert first_loss(teacher, model, batch) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("kind", "head"), [("t5", ""), ("bert", "ForQuestionAnswering")])
def test_recover_learns_nothing_from_padding(kind, head):
    teacher, models = build(kind, head).double(), []
    for filler in (3, 4):
        batch = {"input_ids": IDS.where(RIGHT, filler), "attention_mask": RIGHT.long()}
        if kind == "t5":
            batch |= with_targets("mask")[0] | {"decoder_input_ids": TARGETS.where(OF_TARGETS, filler)}
        models.append(copy.deepcopy(teacher))
        sparsify.prune(models[-1], 0.5)
        found = sparsify.recover(models[-1], teacher, [batch], steps=4)
        assert found.loss_after < found.loss_before
    same_weights(*models, 1e-7)
