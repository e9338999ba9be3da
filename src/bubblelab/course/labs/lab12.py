"""Lab 12: forecast a server, bound its cache, serve until each reply ends, and keep a latency budget."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from math import inf, isclose
from random import Random
from statistics import mean

import torch
import torch.distributed as dist
from torch import Tensor

from ...analysis.serving import Prices, Served
from ...tables import table
from ..checking import exchange
from ..checking.attempt import Attempt
from ..checking.draws import SEEDS, pick
from ..exercise import Answer, Case, Exercise, Wrong
from . import expect, toy
from .serving_runs import ROUNDING, batches_in, best_fixed, serve_answer, traffic, usual_prefill

WIDTH = 8
VOCABULARY = 50
END = 0
FULL = 0.95  # of the longest pass that is sure to keep the budget
MEAN_SHARE = 0.25  # of the best fixed chunks' mean time to first token


def _draw_server(rng: Random) -> Case:
    stages = rng.randint(3, 8)
    chunk = rng.choice([64, 128, 256])
    return {
        "stages": stages,
        "overhead": rng.randint(3, 9),
        "per_token": rng.choice([0.1, 0.2, 0.25]),
        "requests": stages * rng.randint(4, 12),
        "prompt": chunk * rng.randint(6, 16),
        "chunk": chunk,
    }


def check_forecast(
    attempt: Attempt, stages: int, overhead: int, per_token: float, requests: int, prompt: int, chunk: int
) -> None:
    names = ("The TPOT", "The throughput", "The stalled ITL", "The TTFT")
    tpot, throughput, stall, ttft = expect.numbers(
        attempt.call(), "TPOT", "throughput", "stalled ITL", "TTFT"
    )

    def through(*batches: int) -> float:
        """When the last of these batches, each a count of tokens, leaves a pipeline that was empty."""
        free = [0.0] * stages
        for tokens in batches:
            now = 0.0
            for rank in range(stages):
                now = free[rank] = max(now, free[rank]) + overhead + per_token * tokens
        return free[-1]

    share = requests // stages
    trip = through(share)
    mistakes = {
        "That is one stage. A token must go through them all before the next can start.": trip / stages,
        "That is with all the requests in one batch.": through(requests),
        "That is for a batch of one token. Each request in a batch adds a token.": through(1),
    }
    expect.near(tpot, trip, names[0], mistakes, "Follow one batch through every stage.")

    rate = 1000 * requests / trip
    mistakes = {
        "That is for a millisecond.": rate / 1000,
        "That counts one batch alone.": rate / stages,
        "That counts one request alone.": rate / requests,
    }
    expect.near(throughput, rate, names[1], mistakes, "In one TPOT, every request gains a token.")

    whole = through(prompt)
    mistakes = {
        "The batch cannot overtake the prompt, so it waits at every stage.": trip + whole / stages,
        "The batch need not wait for the prompt to leave. It follows one stage behind.": trip + whole,
        "That is when the prompt comes out. The batch is still behind it.": whole,
    }
    for mistake, value in mistakes.items():
        if isclose(stall, value):  # beside a long prompt, a decode is within the allowance for rounding
            raise Wrong(f"{names[2]}: {stall:g} is not right.\n{mistake}")
    expect.near(
        stall, through(prompt, share), names[2], mistakes, "When does the prompt leave the last stage?"
    )

    count = prompt // chunk
    mistakes = {
        "A chunk need not wait for the one before to leave the pipeline.": count * through(chunk),
        "That is when the last chunk leaves rank 0. It has more stages to go.": count
        * through(chunk)
        / stages,
        "That is for the whole prompt in one batch.": whole,
    }
    advice = "Chunks follow each other as micro-batches do."
    expect.near(ttft, through(*[chunk] * count), names[3], mistakes, advice)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | float = 0) -> Tensor:
    """For one token. `mask` is added to its scores."""
    scores = torch.einsum("hd,hnd->hn", query, keys) / query.shape[-1] ** 0.5
    return torch.einsum("hn,hnd->hd", (scores + mask).softmax(-1), values)


def _window_mistakes(
    q: Tensor, k: Tensor, v: Tensor, token: int, chunk: range, window: int
) -> dict[str, Tensor]:
    """What each common mistake makes of one token's output."""
    query = q[:, token]
    oldest = max(0, token - window + 1)
    kept = max(0, chunk.start - window + 1)  # the oldest token in the cache
    too_far = "It sees too far back. The window counts the token itself"
    too_few = "It sees too few tokens. Trim the cache only after you attend"
    spans = {
        "It sees later tokens of its own chunk.": slice(oldest, chunk.stop),
        "It sees only its own chunk, and nothing of the cache.": slice(max(oldest, chunk.start), token + 1),
        f"{too_far}, and moves within a chunk too.": slice(kept, token + 1),
        f"{too_far}.": slice(max(kept, oldest - 1), token + 1),
        "Its mask starts at the first key, as `is_causal=True` does. Shift it by the cached tokens.": slice(
            kept, kept + token - chunk.start + 1
        ),
        f"{too_few}, and keep the last `window - 1`, or all if there are fewer.": slice(
            oldest + 1, token + 1
        ),
        f"{too_few}.": slice(max(oldest, chunk.stop - window), token + 1),
    }
    mistakes = {text: _attend(query, k[:, span], v[:, span]) for text, span in spans.items()}

    keys, values = k[:, kept : chunk.stop], v[:, kept : chunk.stop]
    visible = torch.tensor([oldest <= place <= token for place in range(kept, chunk.stop)])
    return mistakes | {
        "A mask of floats is added to the scores, and hides nothing. Make it of dtype `torch.bool`.": _attend(
            query, keys, values, visible.double()
        ),
        "The mask is inverted. `attn_mask` is True where a query may look, unlike `masked_fill`'s.": _attend(
            query, keys, values, torch.where(visible, -inf, 0)
        ),
        "The scores are not divided by the square root of `size`.": _attend(
            query * query.shape[-1] ** 0.5, keys[:, visible], values[:, visible]
        ),
    }


def check_window(attempt: Attempt, chunks: list[int], window: int, seed: int) -> None:
    q, k, v = toy.randn(3, 2, sum(chunks), 4, seed=seed)

    def script(answer: Answer, among_others: bool = False) -> Tensor:
        empty = k[:, :0], v[:, :0]
        cache = [part.clone() for part in empty]
        outputs = []
        for pieces in zip(q.split(chunks, 1), k.split(chunks, 1), v.split(chunks, 1)):
            if among_others:
                answer(*(-piece for piece in (*pieces, *empty)), window)
            result = answer(*(piece.clone() for piece in pieces), *cache, window)
            parts = result if isinstance(result, list | tuple) else ()
            if len(parts) != 3 or not all(isinstance(part, Tensor) and part.dim() == 3 for part in parts):
                raise Wrong(f"Expected the output, the keys and the values, each 3-D; got {result!r:.60}.")
            output, *cache = parts
            if output.shape != pieces[0].shape:
                raise Wrong(f"Expected an output of q's shape, {pieces[0].shape}; got {output.shape}.")
            if (held := max(part.shape[1] for part in cache)) >= window:
                raise Wrong(
                    f"The cache holds {held} tokens, and at most {window - 1} can be looked at again.\n"
                    "The window counts the token itself. Mind that `x[:, -0:]` is all of x."
                )
            outputs.append(output)
        return torch.cat(outputs, 1)

    outputs = attempt.run(script)
    end = 0
    for size in chunks:
        start = end
        end += size
        for token in range(start, end):
            oldest = max(0, token - window + 1)
            expected = _attend(q[:, token], k[:, oldest : token + 1], v[:, oldest : token + 1])
            mistakes = _window_mistakes(q, k, v, token, range(start, end), window)
            advice = f"It must see tokens {oldest} to {token}. Check the mask, and the scale of the scores."
            expect.same(outputs[:, token], expected, f"Token {token}'s output", mistakes, advice)
    if not attempt.for_show and not expect.close(attempt.run(partial(script, among_others=True)), outputs):
        raise Wrong(
            "The outputs are right for one request alone, but not when others' chunks run in between.\n"
            "Do you keep tokens in a global variable? All that a request needs must be in its own cache."
        )


def _toy_stage(rank: int, stages: int, prompts: list[list[int]], replies: list[int], seed: int) -> Callable:
    """A stage whose output depends on every earlier token. It ends reply r after `replies[r]` tokens."""
    table = toy.randn(VOCABULARY, WIDTH, seed=seed * stages + rank)
    cache = [torch.zeros(0, WIDTH, dtype=torch.float64) for _ in prompts]

    def stage(request: int, x: Tensor) -> Tensor:
        cached = len(cache[request])
        full = len(prompts[request]) + replies[request] - 1
        if cached >= full:
            raise Wrong(f"Request {request} was run again after its END. It must leave the pipeline.")
        if cached >= len(prompts[request]) and len(x) != 1:
            raise Wrong(
                f"A decode of request {request} has {len(x)} tokens. The cache has all but the newest."
            )
        cache[request] = torch.cat([cache[request], table[x] if rank == 0 else x])
        y = torch.sin(3 * cache[request].cumsum(0))[cached:]
        if rank < stages - 1:
            return y
        logits = y @ table.T
        logits[:, END] = -100
        logits[full - 1 - cached :, END] = 100
        return logits

    return stage


def check_serving(attempt: Attempt, stages: int, lengths: list[int], seed: int) -> None:
    rng = Random(seed)
    prompts = [rng.choices(range(1, VOCABULARY), k=length) for length in lengths]
    replies = rng.sample(range(1, len(lengths) + 4), len(lengths))

    def script(answer: Answer, rank: int, ranks: int) -> object:
        stage = _toy_stage(rank, ranks, prompts, replies, seed)
        passes: Counter[int] = Counter()
        group = dist.new_group()  # so that the check's own message stands in no queue of the answer's

        def meeting(request: int, x: Tensor) -> Tensor:
            # The two passes wait for each other, which shows that they overlap with no need of a clock.
            passes[int(request)] += 1
            if rank == 0 and passes.total() == 2:
                dist.send(torch.zeros(1), ranks - 1, group=group)
            if rank == ranks - 1 and passes.total() == 1:
                dist.recv(torch.zeros(1), 0, group=group)
            return stage(int(request), x)

        return answer(meeting, [torch.tensor(each) for each in prompts] if rank == 0 else None, rank, ranks)

    deadlock = (
        "If every rank is in a send, the last rank's token and rank 0's next activation block each other: "
        "receive a token before that send, or isend the tokens in a process group of their own. "
        "Otherwise, rank 0 must send one request and start a second request before it waits for a token."
    )
    texts = expect.plain(exchange.launch(attempt, script, stages, deadlock)[0])
    texts = expect.items(texts, len(prompts), f"{len(prompts)} lists of tokens from rank 0")

    model = [_toy_stage(rank, stages, prompts, replies, seed) for rank in range(stages)]
    for request, text in enumerate(texts):
        expected: list[int] = []
        while len(expected) < replies[request]:
            x = torch.tensor(expected[-1:] or prompts[request])
            for stage in model:
                x = stage(request, x)
            expected.append(int(x[-1].argmax()))
        if text != expected:
            advice = "Take the last row's logits, and give each stage the number of the request that it runs."
            if text == expected[:-1]:
                advice = "END belongs to the reply."
            elif text == prompts[request] + expected:
                advice = "Return the reply alone, without its prompt."
            elif text == [[token] for token in expected]:
                advice = "The tokens are right. Keep each as a plain number, with `.item()`."
            raise Wrong(f"Reply {request}: one process gives {expected}; got {text!r:.80}.\n{advice}")


def _both_runs(attempt: Attempt, stages: int, seed: int) -> tuple[Served, Served, int, float]:
    """The answer's run, that of the best fixed chunks, their size, and the budget."""
    requests, prices, budget = traffic(stages, seed)

    def script(answer: Answer) -> Served:
        return serve_answer(lambda ready: answer(ready, stages, prices, budget), requests, stages, prices)

    yours = attempt.run(script)
    size, fixed = best_fixed(requests, stages, prices, budget)
    return yours, fixed, size, budget


def _why_over_budget(served: Served, stages: int, prices: Prices, budget: float) -> str:
    batch = max(served.batches, key=prices.pass_time)
    longest = prices.pass_time(batch)
    if longest * (stages + 1) <= budget + ROUNDING:
        return "The passes are short enough. Was a decode ready, and left out of a batch?"
    if isclose(longest, budget, rel_tol=0.005):
        return "One pass takes the whole budget, but a token needs a pass on every stage."
    if isclose(longest * stages, budget, rel_tol=0.005):
        return "S passes take the whole budget, but a token that comes back may find rank 0 busy."
    chunks = [piece for piece in batch if served.is_prefill(piece)]
    prefill = prices.pass_time(chunks) - prices.overhead
    return (
        f"Your longest pass, of {longest:.2f} ms, is too long: {prices.overhead:.2f} of overhead, "
        f"{longest - prices.overhead - prefill:.2f} for decodes, and {prefill:.2f} for chunks of "
        f"{[piece.size for piece in chunks]} tokens. Count all three. Each chunk costs its whole `price`, "
        "which is higher late in a prompt. If you meant the pass to be that long, lower your limit."
    )


def check_scheduler(attempt: Attempt, stages: int, seed: int) -> None:
    yours, fixed, size, budget = _both_runs(attempt, stages, seed)
    gap = max(yours.gaps)
    if gap.length > budget + ROUNDING:
        trace = batches_in(gap, yours.trace)
        _, prices, _ = traffic(stages, seed)
        outlined = [(event.rank, event.action) for event in (trace.rows[-1][0], trace.rows[-1][-1])]
        raise expect.fault(
            f"Request {gap.request} waited {gap.length:.1f} ms between two tokens, and the budget is "
            f"{budget:.1f}. The outlined passes gave those tokens.\n"
            f"{_why_over_budget(yours, stages, prices, budget)}",
            trace,
            *outlined,
        )

    baseline = f"Fixed chunks of {size} tokens give"
    if max(yours.first_tokens) > max(fixed.first_tokens):
        late = yours.first_tokens.index(max(yours.first_tokens))
        if usual_prefill(yours) < FULL * budget / (stages + 1):
            advice = (
                "Your batches leave time unused. Early in a prompt, more tokens fit than late in it. "
                "If you allow for that, is your limit for a pass lower than it need be?"
            )
        else:
            advice = (
                "Your passes are full, so it is the order. Which prompts overtook it, with how much left?"
            )
        raise Wrong(
            f"Request {late}, with a prompt of {yours.requests[late].prompt} tokens, has the longest "
            f"TTFT: {max(yours.first_tokens):.0f} ms. {baseline} "
            f"{max(fixed.first_tokens):.0f}, and you may take no longer.\n{advice}"
        )
    if mean(yours.first_tokens) > MEAN_SHARE * mean(fixed.first_tokens):
        raise Wrong(
            f"The mean TTFT is {mean(yours.first_tokens):.0f} ms. {baseline} "
            f"{mean(fixed.first_tokens):.0f}, and you may take {MEAN_SHARE:.0%} of that.\n"
            "Most prompts are short. What do they wait behind?"
        )


def reward_scheduler(attempt: Attempt) -> None:
    yours, fixed, size, budget = _both_runs(attempt, **SCHEDULER_CASES[1])
    print(f"Simulated, in ms, with a budget of {budget:.1f} between tokens:")
    rows = [["", "longest ITL", "mean TTFT", "longest TTFT"]]
    for name, run in {f"fixed chunks of {size}": fixed, "yours": yours}.items():
        waits = run.first_tokens
        rows.append([name, f"{run.longest_gap:.1f}", f"{mean(waits):.0f}", f"{max(waits):.0f}"])
    print(table(rows))


SCHEDULER_CASES: list[Case] = [{"stages": 2, "seed": 0}, {"stages": 4, "seed": 1}, {"stages": 6, "seed": 2}]

EXERCISES = [
    Exercise(
        "forecast_serving",
        3,
        check_forecast,
        given=_draw_server,
        hints=[
            "Start with one pass: how many tokens has a batch of decodes, and what does a stage take on it?",
            "Draw the prompt's S long boxes, and then fit the batch's short boxes in behind them.",
            "The chunks of a prompt make the forward half of a GPipe step.",
        ],
    ),
    Exercise(
        "windowed_attention",
        4,
        check_window,
        cases=[
            {"chunks": [2], "window": 4, "seed": 0},
            {"chunks": [2, 1, 1, 1], "window": 3, "seed": 1},
            {"chunks": [2, 3, 6, 1, 1], "window": 4, "seed": 2},
            {"chunks": [2, 1, 2], "window": 1, "seed": 3},
        ],
        draw=lambda rng: {
            "chunks": rng.choices(range(1, 9), k=5),
            "window": rng.randint(2, 9),
            "seed": rng.choice(SEEDS),
        },
        hints=[
            "Put the new keys after the cached ones. At which index is the first query's own key?",
            "Make a table of how far each key lies behind each query. Which distances are allowed?",
            "Trim the cache after you attend: the chunk's first token needs keys that its last does not.",
        ],
    ),
    Exercise(
        "serve_until_end",
        6,
        check_serving,
        cases=[
            {"stages": 2, "lengths": [3, 2], "seed": 0},
            {"stages": 3, "lengths": [4, 1, 6, 2, 3], "seed": 1},
        ],
        draw=lambda rng: {
            "stages": rng.randint(2, 3),
            "lengths": rng.choices(range(1, 9), k=rng.randint(2, 6)),
            "seed": rng.choice(SEEDS),
        },
        hints=[
            "What must a rank know before it can receive an activation? Send that first, as in lab 0.",
            "Messages on a link keep their order, so tokens come back in the order that passes went out.",
            "When every other rank holds a request, rank 0 must receive first. A header can say stop, too.",
        ],
    ),
    Exercise(
        "next_batch",
        7,
        check_scheduler,
        cases=SCHEDULER_CASES,
        draw=pick(stages=range(2, 7), seed=SEEDS),
        hints=[
            "Suppose that no pass takes longer than c. How long can an ITL be, with the wait for rank 0?",
            "Take the overhead and the decodes out of c first. The time that is left is for prompts.",
            "The order of the prompts hardly changes the total work. Which order makes the mean wait least?",
        ],
        reward=reward_scheduler,
    ),
]
