import asyncio
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.errors import Busy, Refused
from inference.protocol import Delta, Finish
from webapp.arena import lockstep
from webapp.arena.lockstep import FAILED, STEP_CHARACTERS, Lockstep
from webapp.arena.self_identification import is_self_identifying
from webapp.catalog.models import LanguageModel


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer, so that a test of pace takes no time and is exact."""

    now = 0.0

    def __init__(self):
        super().__init__()
        select = self._selector.select

        def skip(timeout):
            assert timeout is not None, "Nothing is left that could wake the test."
            self.now += timeout
            return select(0)

        self._selector.select = skip

    def time(self):
        return self.now


async def stream_text(text, size, seconds, error=None):
    for start in range(0, len(text), size):
        await asyncio.sleep(seconds)
        yield Delta(0, text[start : start + size])
    if error:
        raise error
    yield Finish(0, "stop")


def collect_output(*streams):
    """For each side, every (moment, text or error) that leaves the server. Also the causes kept back."""
    causes = []

    async def record_cause(cause):
        causes.append(cause)

    async def watch(events):
        seen, clock = [], asyncio.get_running_loop().time
        try:
            async for event in events:
                if isinstance(event, Delta):
                    seen.append((round(clock(), 6), event.text))
        except Refused as error:
            seen.append((clock(), str(error)))
        return seen

    async def watch_sides():
        paced = Lockstep(streams, record_cause)
        return await asyncio.gather(watch(paced.stream_side(0)), watch(paced.stream_side(1)))

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return (*runner.run(watch_sides()), causes)


writers = st.tuples(
    st.builds(lambda length: ("aé 🙂\n" * 40)[:length], st.integers(0, 200)),
    st.integers(1, 300),
    st.sampled_from([0, 0.01, 0.3]),
)


@given(writers, writers)
def test_both_sides_get_equal_pieces_at_equal_moments_and_lose_nothing(first, second):
    a, b, _ = collect_output(stream_text(*first), stream_text(*second))
    for side, (text, *_) in (a, first), (b, second):
        assert "".join(chunk for _, chunk in side) == text
        assert all(len(chunk) == STEP_CHARACTERS for _, chunk in side[:-1])
    assert all(event_a[0] == other[0] for event_a, other in zip(a, b, strict=False))


@pytest.mark.parametrize("long_one_is_fast", [True, False])
def test_the_longer_answer_keeps_the_pace_whichever_model_was_the_fast_one(long_one_is_fast):
    fast, slow = (100, 0.001), (4, 0.1)
    speeds = (slow, fast) if long_one_is_fast else (fast, slow)
    _, long, _ = collect_output(stream_text("s" * 328, *speeds[0]), stream_text("l" * 968, *speeds[1]))
    gaps = [later[0] - previous[0] for previous, later in pairwise(long)][25:-1]
    assert gaps == pytest.approx([0.4] * len(gaps), abs=0.02)


def test_a_failure_looks_the_same_on_both_sides():
    a, b, causes = collect_output(
        stream_text("a" * 900, 9, 0.1), stream_text("b" * 40, 4, 0.1, Busy("The server of oak is busy."))
    )
    assert [(at, len(text)) for at, text in a] == [(at, len(text)) for at, text in b]
    assert a[-1][1] == b[-1][1] == FAILED
    assert causes == ["The server of oak is busy."]


def test_a_server_that_ignores_the_token_limit_is_cut_off():
    assert (
        "far past"
        in collect_output(stream_text("a" * (lockstep.MAX_BUFFERED_CHARACTERS + 1), 10**6, 0), stream_text("b", 1, 5))[
            2
        ][0]
    )


BASE = LanguageModel(name="small-360m", location="HuggingFaceTB/SmolLM2-360M-Instruct", kind="causal")
PAIR = [LanguageModel(name="helper-v2", parent=BASE), LanguageModel(name="b", remote_name="org/Qwen2.5-7B")]
PAIR += [LanguageModel(name=name) for name in ("helper", "happy", "step-2")]


@pytest.mark.parametrize(
    "text",
    [
        "I'm a helpful AI assistant named SmolLM, and glad to help.",
        "I was trained by Hugging Face.",
        "As an AI language model developed by OpenAI, I cannot.",
        "You are talking to **Helper V2**.",
        "This is qwen2.5 7b.",
        "I’m Claude.",
        "My name is Qwen Chat.",
        "I am a large language model, trained by Google.",
        "Hi! I'm Bo, an AI assistant that was made by the team at Meta.",
        "My name is helper and I like it here.",
        "I'm **Happy** and I answer questions.",
        "Signed, step-2",
    ],
)
def test_an_answer_that_names_its_model(text):
    assert is_self_identifying(text, PAIR)


@pytest.mark.parametrize(
    "text",
    [
        "Option b is a small helper function.",
        "React was developed by Meta. I am glad you asked.",
        "A llama is a camelid.",
        "My name is Claude Dubois, and I am writing about my lease.",
        "I am Gemma Clarke.",
        "I am fond of philosophy.",
        "I'm not sure, but you can get directions from Google Maps.",
        "I'm happy to explain how a llama differs from an alpaca.",
        "Write a helper function in step 2.",
        "I'm afraid that Android was developed by Google.",
        "Try another, such as a model trained by Meta.",
        "I am " * 20_000,
    ],
    ids=range(12),
)
def test_an_answer_that_does_not(text):
    assert not is_self_identifying(text, PAIR)
