import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from training.data.packing import Example, Pack, TokenSequence, split_micro_batches
from training.model.attention import BlockTree
from training.model.flex import BLOCK_SIZE, FlexTree, build_block_mask
from training.model.logprobs import compute_label_logprobs

CPU = torch.device("cpu")
ids = st.lists(st.sampled_from([1, 2, 256, 257]), min_size=1, max_size=90)
examples = st.lists(
    st.builds(
        lambda prompt, answers: Example([TokenSequence.from_prompt_and_answer(prompt, a) for a in answers]),
        ids,
        st.lists(ids, min_size=1, max_size=3),
    ),
    min_size=1,
    max_size=4,
)


@given(examples)
def test_each_read_sees_its_own_sequence_and_nothing_else(examples):
    pack = Pack(examples, CPU)
    one_hot = torch.eye(len(pack.ids))[None, None]  # With equal scores, a node's output shows which nodes it sees.
    sees = BlockTree(pack).attend(one_hot * 0, one_hot, one_hot, None, None, None)[0, :, 0].numpy() > 0
    reads = [(sequence, position) for sequence in pack.sequences for position in sequence.reads]
    for (sequence, position), row in zip(reads, pack.rows, strict=True):
        seen = sees[pack.nodes[row]]
        assert pack.ids[seen].tolist() == sequence.ids[: position + 1].tolist()
        assert pack.positions[seen].tolist() == list(range(position + 1))


@given(examples)
def test_every_beginning_is_computed_once(examples):
    sequences = [sequence for example in examples for sequence in example.sequences]
    beginnings = {tuple(sequence.ids[: n + 1]) for sequence in sequences for n in range(len(sequence.ids))}
    assert len(Pack(examples, CPU).ids) == len(beginnings) == Example(sequences).size


@given(examples, st.integers(1, 400))
def test_micro_batches_keep_rankings_whole_and_stay_in_budget(examples, budget):
    groups = list(split_micro_batches(examples, budget))
    assert sorted(map(id, examples)) == sorted(id(example) for group in groups for example in group)
    assert all(len(group) == 1 or len(Pack(group, CPU).ids) <= budget for group in groups)


@given(examples, st.integers(1, 400))
def test_padded_micro_batches_count_their_padding(examples, budget):
    for group in split_micro_batches(examples, budget, shared=False):
        lengths = [len(sequence.ids) for example in group for sequence in example.sequences]
        assert len(group) == 1 or len(lengths) * max(lengths) <= budget


def make_long_pack(seed):
    draw = np.random.default_rng(seed)
    prompts = [draw.integers(0, 9, draw.integers(1, 500)) for _ in range(2)]
    answers = [[draw.integers(0, 9, draw.integers(1, 300)) for _ in range(2)] for _ in prompts]
    return Pack(
        [
            Example([TokenSequence.from_prompt_and_answer(p, a) for a in prompt_answers])
            for p, prompt_answers in zip(prompts, answers, strict=True)
        ],
        CPU,
    )


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([None, 40, 300]))
def test_flex_attention_skips_only_closed_blocks_and_trusts_only_open_ones(seed, window):
    """The uncompiled kernel ignores these lists, so they are checked against the rule for single tokens."""
    mask = build_block_mask(make_long_pack(seed), window)
    nodes = torch.arange(mask.shape[-1])
    tiles = mask.mask_mod(0, 0, nodes[:, None], nodes).unflatten(0, (-1, BLOCK_SIZE)).unflatten(2, (-1, BLOCK_SIZE))
    for row, (some, fully_visible) in enumerate(zip(tiles.any(3).any(1), tiles.all(3).all(1), strict=True)):
        masked = set(mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist())
        trusted = set(mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist())
        needed = set(some.nonzero()[:, 0].tolist())
        assert trusted == set(fully_visible.nonzero()[:, 0].tolist()) and not trusted & masked
        assert needed <= masked | trusted and (window or needed == masked | trusted)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "sinks"), [(None, None), (40, torch.tensor([-1.0, 0, 1, 3]))])
def test_flex_attention_equals_attention_by_blocks(window, sinks):
    pack = make_long_pack(0)
    torch.manual_seed(0)
    arguments = *(torch.randn(1, heads, len(pack.ids), 16) for heads in (4, 2, 2)), 0.3, window, sinks
    torch.testing.assert_close(FlexTree(pack).attend(*arguments), BlockTree(pack).attend(*arguments))


def test_attention_over_many_records_is_linear():
    draw = np.random.default_rng(0)
    tree = BlockTree(
        Pack(
            [Example([TokenSequence.from_prompt_and_answer([1] * 20, draw.integers(2, 999, 40))]) for _ in range(200)],
            CPU,
        )
    )
    assert max(len(keys) for _, keys in tree.blocks) <= 64 + 60


def test_sliced_log_probabilities_and_their_gradients_equal_the_plain_ones(monkeypatch):
    monkeypatch.setattr("training.model.logprobs.CHUNK_LOGITS", {"cpu": 1})
    torch.manual_seed(0)
    inputs = [(3 * torch.randn(9, 16)).requires_grad_(), torch.randn(1300, 16, requires_grad=True)]
    rows, labels = torch.tensor([0, 0, 3, 8, 8, 5]), torch.tensor([0, 511, 512, 1299, 1299, 1024])
    weights = torch.randn(6)
    actual = compute_label_logprobs(*inputs, rows, labels)
    plain = (inputs[0] @ inputs[1].T).log_softmax(-1)[rows, labels]
    torch.testing.assert_close(actual, plain)
    torch.testing.assert_close(
        torch.autograd.grad(actual @ weights, inputs), torch.autograd.grad(plain @ weights, inputs)
    )
