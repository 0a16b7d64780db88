"""The official client against the real three processes."""

import openai
import pytest


@pytest.fixture(scope="module")
def api(site):
    key = site.run_command("user", "api-caller", "--role", "user", "--api-key")["api_key"]
    with openai.OpenAI(base_url=site.url + "/v1", api_key=key, max_retries=0) as client:
        yield client


@pytest.mark.parametrize("fixture", ["site_llm", "site_ngram"])
def test_seed_n_stop_logprobs_and_streaming_agree(api, request, fixture):
    parameters = {
        "model": request.getfixturevalue(fixture),
        "messages": [{"role": "user", "content": "The cat"}],
        "max_tokens": 24,
        "seed": 1,
        "n": 3,
    }
    completion = api.chat.completions.create(**parameters, logprobs=True, top_logprobs=2)
    texts = [choice.message.content for choice in completion.choices]
    assert len(set(texts)) > 1
    assert 0 < completion.usage.completion_tokens <= 72
    for choice in completion.choices:
        tokens = choice.logprobs.content
        assert "".join(token.token for token in tokens) == choice.message.content
        assert all(token.logprob <= 0 and len(token.top_logprobs) == 2 for token in tokens)

    stop = next(character for character in reversed(max(texts, key=len)) if character.isalnum())
    streamed = [""] * 3
    for chunk in api.chat.completions.create(**parameters, stream=True, stop=stop):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == [text.split(stop)[0] for text in texts]


def test_a_prompt_beyond_the_context_is_refused(api, site_llm):
    with pytest.raises(openai.BadRequestError) as caught:
        api.chat.completions.create(model=site_llm, messages=[{"role": "user", "content": "x " * 3000}], stream=True)
    assert caught.value.code == "context_length_exceeded"
