"""Answers to lab 12."""

import sys

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from . import derived, one_number_changed

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@derived
def forecast_rounded(names):
    numbers = np.round(names["forecast_serving"](), 1)
    return lambda: numbers


def whole_prompt_pass(given):
    return given["overhead"] + given["per_token"] * given["prompt"]


def decode_pass(given):
    return given["overhead"] + given["per_token"] * given["requests"] / given["stages"]


def stalled_for(decode_passes):
    def stall(given, _):
        return given["stages"] * whole_prompt_pass(given) + decode_passes(given) * decode_pass(given)

    return one_number_changed("forecast_serving", 2, stall)


def chunks_one_by_one(given, right):
    one_pass = given["overhead"] + given["per_token"] * given["chunk"]
    return given["prompt"] / given["chunk"] * given["stages"] * one_pass


WHOLE_CACHE = []


def with_a_global_cache(q, k, v, keys, values, window):
    output, *WHOLE_CACHE[:] = token_by_token(trims=False)(q, k, v, *(WHOLE_CACHE or (keys, values)), window)
    return output, keys, values


def with_kept_masks(key):
    masks = {}

    def answer(q, k, v, keys, values, window):
        keys, values = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        n, total = q.shape[1], keys.shape[1]
        mask = torch.ones(n, total).tril(total - n).triu(total - n - window + 1).bool()
        mask = masks.setdefault(key(n, total, window), mask)
        output = torch.nn.functional.scaled_dot_product_attention(q, keys, values, attn_mask=mask)
        oldest = max(0, total - window + 1)
        return output, keys[:, oldest:], values[:, oldest:]

    return answer


def token_by_token(causal=True, slides=True, trims=True, remembers=True):
    def answer(q, k, v, keys, values, window):
        cached = keys.shape[1]
        keys, values = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        rows = []
        for i in range(q.shape[1]):
            start = max(0 if remembers else cached, cached + i + 1 - window) if slides else 0
            seen = slice(start, cached + i + 1 if causal else None)
            scores = q[:, i : i + 1] @ keys[:, seen].mT / q.shape[2] ** 0.5
            rows.append(scores.softmax(-1) @ values[:, seen])
        kept = slice(max(0, keys.shape[1] - window + 1) if trims else 0, None)
        return [torch.cat(rows, 1), keys[:, kept], values[:, kept]]

    return answer


def with_a_mask(options=lambda mask: {"attn_mask": mask}, trims_first=False):
    def answer(q, k, v, keys, values, window):
        keys, values = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        if trims_first:
            keys, values = keys[:, -window:], values[:, -window:]
        cached = keys.shape[1] - q.shape[1]
        mask = torch.ones(q.shape[1], keys.shape[1]).tril(cached).triu(cached - window + 1).bool()
        oldest = max(0, keys.shape[1] - window + 1)
        output = scaled_dot_product_attention(q, keys, values, **options(mask))
        return output, keys[:, oldest:], values[:, oldest:]

    return answer


def as_in_the_lesson(own_group=True, with_prompt=False, blocks=False, keep=int):
    """Every send is an isend, and rank 0 starts all the prompts before it takes a token."""

    def answer(stage, prompts, rank, stages):
        group = dist.new_group([0, stages - 1]) if own_group else None
        outbox, in_flight = [], []

        def send(tensor, to=rank + 1, group=None):
            if blocks and to > 0:
                return dist.send(tensor, to)
            outbox.append((dist.isend(tensor, to, group=group), tensor))

        def receive(tensor, source=rank - 1, group=None):
            dist.recv(tensor, source, group=group)
            return tensor

        def run(request, x):
            y = stage(request, x)
            if rank == stages - 1:
                return send(y[-1].argmax(), 0, group)
            send(torch.tensor([request, len(y)]))
            send(y)
            in_flight.append(request)

        texts = [prompt.tolist() if with_prompt else [] for prompt in prompts or []]
        for request, prompt in enumerate(prompts or []):
            run(request, prompt)
        while rank == 0 and in_flight:
            request, token = in_flight.pop(0), receive(torch.tensor(0), stages - 1, group)
            texts[request].append(keep(token))
            if token != 0:
                run(request, token[None])
        while rank > 0 and (header := receive(torch.tensor([0, 0])).tolist())[1]:
            run(header[0], receive(torch.empty(header[1], 8)))
        if rank < stages - 1:
            send(torch.tensor([0, 0]))
        for handle, _ in outbox:
            handle.wait()
        return texts

    return answer


def in_rounds(together=True, keeps_end=True, resends=False, stops=True):
    """Every rank is told each round's requests, and the last one answers once the round is over."""

    def answer(stage, prompts, rank, stages):
        texts = [prompt.tolist() for prompt in prompts or []]
        waiting = dict(enumerate(prompts or []))
        while True:
            plan = [[(request, len(x)) for request, x in waiting.items()][: None if together else 1]]
            dist.broadcast_object_list(plan, 0)
            if not plan[0]:
                return [text[len(p) : None if keeps_end else -1] for text, p in zip(texts, prompts or [])]
            tokens = [{}]
            for request, count in plan[0]:
                x = waiting.pop(request) if rank == 0 else torch.empty(count, 8)
                if rank > 0:
                    dist.recv(x, rank - 1)
                y = stage(request, x)
                if rank < stages - 1:
                    dist.send(y, rank + 1)
                tokens[0][request] = int(y[-1].argmax())
            dist.broadcast_object_list(tokens, stages - 1)
            for request, token in tokens[0].items() if rank == 0 else ():
                texts[request].append(token)
                if token != 0 or not stops:
                    waiting[request] = torch.tensor(texts[request] if resends else [token])

    return answer


def by_formula(waits=1, order=lambda request: request.left, sees_cache=True, share=1.0, pays_overhead=True):
    """It solves the quadratic for each chunk."""

    def answer(ready, stages, prices, budget):
        overhead, a, b = prices
        room = share * budget / (stages + waits) - overhead * pays_overhead
        batch = {}
        for request in sorted(ready, key=lambda request: (request.left > 0, order(request))):
            slope = a + b * request.cached * sees_cache
            fits = int((np.sqrt(slope**2 + 2 * b * max(room, 0)) - slope) / b)
            n = batch[request.number] = np.minimum(request.left, fits) if request.left else 1
            room -= n * (slope + b * n / 2)
        return batch

    return answer


WRONG = {
    "forecast_serving": [
        (
            one_number_changed("forecast_serving", 0, lambda given, right: right / given["stages"]),
            "one stage",
        ),
        (one_number_changed("forecast_serving", 1, lambda _, right: right / 1000), "a millisecond"),
        (one_number_changed("forecast_serving", 2, lambda given, _: whole_prompt_pass(given)), "last stage"),
        (one_number_changed("forecast_serving", 3, chunks_one_by_one), "need not wait"),
        (stalled_for(lambda given: given["stages"]), "one stage behind"),
        (stalled_for(lambda given: 0), "still behind it"),
    ],
    "windowed_attention": [
        (token_by_token(causal=False), "later tokens"),
        (token_by_token(slides=False), "too far back"),
        (token_by_token(trims=False), "The cache holds"),
        (token_by_token(remembers=False), "nothing of the cache"),
        (with_a_global_cache, "in a global variable"),
        (with_kept_masks(lambda n, total, window: (n, window)), "RuntimeError"),
        (with_a_mask(lambda mask: {"is_causal": True}), "is_causal"),
        (with_a_mask(lambda mask: {"attn_mask": mask.double()}), "mask of floats"),
        (with_a_mask(lambda mask: {"attn_mask": ~mask}), "inverted"),
        (with_a_mask(lambda mask: {"attn_mask": mask, "scale": 1}), "square root"),
        (with_a_mask(trims_first=True), "only after you attend"),
    ],
    "serve_until_end": [
        (in_rounds(together=False), "a second request"),
        (in_rounds(keeps_end=False), "END belongs"),
        (in_rounds(resends=True), "all but the newest"),
        (in_rounds(stops=False), "after its END"),
        (as_in_the_lesson(own_group=False), "block each other"),
        (as_in_the_lesson(blocks=True), "Only a first message"),
        (as_in_the_lesson(keep=lambda token: token[None]), "plain number"),
        (as_in_the_lesson(with_prompt=True), "without its prompt"),
    ],
    "next_batch": [
        (by_formula(waits=0), "rank 0 busy"),
        (by_formula(waits=-1), "a pass on every stage"),  # on the first case's two stages
        (by_formula(pays_overhead=False), "Count all three"),
        (by_formula(sees_cache=False), "late in a prompt"),
        (by_formula(order=lambda request: request.number), "wait behind"),
        (by_formula(share=0.7), "time unused"),
        (by_formula(order=lambda request: request.cached), "it is the order"),
        (lambda ready, *_: {}, "is empty"),
        (lambda ready, *_: {99: 1}, "not ready"),
        (lambda ready, *_: {each.number: 1000 for each in ready}, "what is left"),
    ],
}
RIGHT = {
    "forecast_serving": [forecast_rounded],
    "windowed_attention": [token_by_token(), with_a_mask(), with_kept_masks(lambda *sizes: sizes)],
    "serve_until_end": [in_rounds(), as_in_the_lesson()],
    "next_batch": [by_formula()],
}
