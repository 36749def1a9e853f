"""What `generate` is asked for keeps its meaning."""

import concurrent.futures

import pytest
import torch

from ...sampling.support import assert_distributed
from ...support.checks import assert_close
from ...support.data import F32
from ..support import transformers
from .support import counted, fused_and_not, fused_steps, model_of, prompts, with_logits


@pytest.fixture
def pair(gk, data):
    return fused_and_not(gk, model_of("gemma3_text", data.device, F32, tie_word_embeddings=False))


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, transformers().Cache))


def assert_same_caches(ours, theirs):
    assert ours.get_seq_length() == theirs.get_seq_length()
    for one, other in zip(ours.layers, theirs.layers, strict=True):
        assert one.get_seq_length() == other.get_seq_length()
        assert_close(one.keys, other.keys.double())
        assert_close(one.values, other.values.double())


class Listener:
    """A streamer, a processor and a stopping rule, which notes all that it is shown."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(("put", tokens.device.type, tokens.tolist()))

    def end(self):
        self.seen.append("end")

    def process(self, ids, scores):
        self.seen.append(("process", ids.tolist(), scores.dtype))
        return scores.index_fill_(1, ids[:, -1], -torch.inf)

    def stop(self, ids, scores):
        self.seen.append(("stop", ids.tolist()))
        return ids.shape[1] >= 12 + torch.arange(len(ids), device=ids.device)


def test_streamers_processors_and_stopping_rules_see_the_same(gk, data, pair):
    inputs, listeners = prompts(data.device), (Listener(), Listener())
    end = pair[1].generate(**inputs, max_new_tokens=1)[0, -1].item()
    with fused_steps(gk) as steps:
        texts = [
            model.generate(
                **inputs,
                max_new_tokens=20,
                eos_token_id=end,
                streamer=listener,
                logits_processor=[listener.process],
                stopping_criteria=[listener.stop],
            )
            for model, listener in zip(pair, listeners, strict=True)
        ]
    assert steps and torch.equal(*texts) and texts[0].shape[1] < 16
    assert listeners[0].seen == listeners[1].seen


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, True),
        ({"do_sample": True, "top_k": 1, "num_return_sequences": 2}, True),
        ({"prefill_chunk_size": 4}, True),
        ({"guidance_scale": 1.5}, True),
        ({"tokenizer": "as stop_strings needs"}, True),
        ({"max_new_tokens": 2}, True),
        ({"max_new_tokens": 1}, False),
        ({"num_beams": 2}, False),
        ({"use_cache": False}, False),
        ({"cache_implementation": "static", "disable_compile": True}, False),
        ({"prompt_lookup_num_tokens": 2}, False),
    ],
    ids=str,
)
def test_options(gk, data, pair, options, is_fused):
    inputs = prompts(data.device, [9])
    with fused_steps(gk) as steps:
        texts = [model.generate(**inputs, **{"max_new_tokens": 8} | options) for model in pair]
    assert torch.equal(*texts) and bool(steps) == is_fused


def test_a_prompt_of_embeddings(gk, data, pair):
    inputs = prompts(data.device)
    inputs["inputs_embeds"] = pair[1].get_input_embeddings()(inputs.pop("input_ids"))
    with fused_steps(gk) as steps:
        assert torch.equal(*(model.generate(**inputs, max_new_tokens=8) for model in pair))
    assert steps


def test_hidden_states_and_attentions_come_from_the_modules(gk, data):
    model = model_of("qwen3", data.device, F32)
    model.set_attn_implementation("eager")
    pair, inputs = fused_and_not(gk, model), prompts(data.device)
    options = {"output_hidden_states": True, "output_attentions": True}
    ours, theirs = (with_logits(model, inputs, 3, **options) for model in pair)
    torch.testing.assert_close(
        (ours.hidden_states, ours.attentions), (theirs.hidden_states, theirs.attentions)
    )
    with fused_steps(gk) as steps:
        pair[0].generate(**inputs, max_new_tokens=3)
    assert steps


@pytest.mark.parametrize("kind", ["gemma3_text", "deepseek_v3"])
@pytest.mark.parametrize("knows_windows", [False, True])
def test_a_users_cache_carries_a_talk_on(gk, data, kind, knows_windows):
    pair = fused_and_not(gk, model_of(kind, data.device, F32, tie_word_embeddings=False))
    caches = [transformers().DynamicCache(config=m.config if knows_windows else None) for m in pair]
    ids = prompts(data.device, [4])["input_ids"]
    for tokens in (3, 12):

        def stop(text, _, end=ids.shape[1] + tokens):
            return text.new_full([1], text.shape[1] >= end, dtype=torch.bool)

        options = {"attention_mask": torch.ones_like(ids), "stopping_criteria": [stop]}
        with fused_steps(gk) as steps:
            texts = [
                model.generate(ids, past_key_values=cache, max_new_tokens=30, **options)
                for model, cache in zip(pair, caches, strict=True)
            ]
        assert steps and torch.equal(*texts)
        assert_same_caches(*caches)
        ids = torch.cat([texts[0], ids[:, :3]], 1)


def test_scores_logits_and_the_cache_are_returned(gk, data, pair):
    inputs, options = (
        prompts(data.device, [7, 7]),
        {"do_sample": True, "top_k": 1, "temperature": 0.5},
    )
    ours, theirs = (with_logits(model, inputs, output_scores=True, **options) for model in pair)
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(
        (ours.scores, ours.logits), (theirs.scores, theirs.logits), atol=1e-4, rtol=0
    )
    assert_same_caches(cache_of(ours), cache_of(theirs))


def test_sampling_has_the_distribution_of_transformers_scores(gk, data):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "initializer_range": 0.5}
    fused, unfused = fused_and_not(gk, model_of("llama", data.device, F32, **sizes))
    inputs = prompts(data.device, [2])
    options = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.1}
    scores = with_logits(unfused, inputs, 1, output_scores=True, **options).scores[0][0]
    texts = []
    for _ in range(2):
        torch.manual_seed(1)
        texts.append(
            fused.generate(**inputs, max_new_tokens=2, num_return_sequences=4000, **options)
        )
    assert torch.equal(*texts)
    assert_distributed(texts[0][:, 2], scores.softmax(0))


def test_a_failing_processor_leaves_the_model_usable(gk, data, pair):
    def fail(ids, scores):
        if ids.shape[1] == 13:
            raise KeyError("mine")
        return scores

    inputs = prompts(data.device)
    with pytest.raises(KeyError, match="mine"):
        pair[0].generate(**inputs, max_new_tokens=8, logits_processor=[fail])
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=8) for model in pair))


@pytest.mark.raw_memory
def test_threads_share_a_model(gk, data, pair):
    batches = [prompts(data.device, [n, 3]) for n in range(3, 9)]
    options = {"max_new_tokens": 12, "do_sample": True, "top_k": 1}
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda inputs: pair[0].generate(**inputs, **options), batches))
    for inputs, text in zip(batches, texts, strict=True):
        assert torch.equal(text, pair[1].generate(**inputs, max_new_tokens=12))


@pytest.mark.raw_memory
def test_a_sequence_that_ends_is_padded(gk, data, pair):
    inputs = prompts(data.device)
    free = pair[1].generate(**inputs, max_new_tokens=9)
    ends = [free[row, 9 + 2 * row].item() for row in range(3)]
    ours, theirs = (model.generate(**inputs, max_new_tokens=9, eos_token_id=ends) for model in pair)
    assert torch.equal(ours, theirs) and ours.shape[1] < free.shape[1]


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "deepseek_v3"])
def test_one_graph_serves_every_step_and_later_calls(gk, data, kind, format):
    model = model_of(kind, data.device)
    if format:
        gk.convert_model(model, format=format, verbose=False)
    gk.fuse_model(model, verbose=False)
    first, second = prompts(data.device), prompts(data.device, [3, 20, 11])
    with (
        counted(torch.cuda.CUDAGraph, "capture_end") as captures,
        counted(torch.cuda.CUDAGraph, "replay") as replays,
    ):
        results = [with_logits(model, inputs).logits for inputs in (first, second, first)]
        assert (len(captures), len(replays)) == (1, 8 + 9 + 9)
        assert torch.equal(torch.stack(results[0]), torch.stack(results[2]))
        model.cpu().cuda()
        assert torch.equal(torch.stack(with_logits(model, first).logits), torch.stack(results[0]))
        assert len(captures) == 2
