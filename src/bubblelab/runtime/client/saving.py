"""Pipeline.save_pretrained. Each rank writes its own part, and no file is replaced until all are written."""

import shutil
import tempfile
from collections import ChainMap, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...models.pretrained import writing
from ..processes import torchrun
from ..training.placement import ranks_of_layers
from .agreement import wait_for_all_to_end
from .state import differs_from, from_each_rank, unsent_weights
from .workers import Workers

T = TypeVar("T")


def save_pretrained(workers: Workers, model: Any, folder: Path) -> None:
    def on_lead(do: Callable[..., T], *arguments: Any) -> T:
        """Under torchrun one process does it, and all get its result or its error."""
        assert workers.pool
        answer: Any = _tried(do, *arguments) if torchrun.is_lead() else None
        return _result(workers.pool.gather(answer)[0], folder)

    def on_ranks(uses: list[Callable[[dict[str, Any]], T]]) -> list[T]:
        tried = {rank: partial(_tried, use) for rank, use in zip(names, uses)}
        return [_result(answer, folder) for answer in from_each_rank(workers, tried)]

    if workers.pool and workers.is_closed:
        wait_for_all_to_end(workers.pool)
    if workers.pool and any(workers.pool.gather(workers.originals.have_other_parameters())):
        raise ValueError(
            "Your model has had its parameters replaced, resized or cast, so it no longer describes the "
            "pipeline's weights. Save before such a change, or save state_dict()."
        )
    if workers.is_closed and _has_other_weights(workers):
        raise ValueError(
            "Your model has been given other weights since the pipeline closed. To save those, call the "
            "model's own save_pretrained. To save the pipeline's, first load its state_dict() into the model."
        )
    if not writing.is_peft(model):
        writing.require_safe_to_save(model, folder)
    names = _names_by_rank(workers, model)
    draft = on_lead(_new_draft, folder)
    try:
        if writing.is_peft(model):  # an adapter is small, and PEFT reads it from one file
            parts = on_ranks([partial(writing.only, own) for own in names.values()])
            on_lead(writing.write_adapter, model, draft, dict(ChainMap(*parts)))
        else:
            files = on_lead(writing.free_names, folder, len(names))
            shards = [
                writing.Shard(type(model), model.config, own, draft / file)
                for own, file in zip(names.values(), files)
            ]
            sizes = on_ranks([shard.write for shard in shards])
            on_lead(writing.write_description, model, draft, dict(zip(files, sizes)))
        on_lead(writing.publish, draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _has_other_weights(workers: Workers) -> bool:
    """Has the caller loaded any, such as its best ones, that the last snapshot lacks?"""
    if not workers.pool or not workers.updates:
        return False
    unsent = unsent_weights(workers)
    checks = dict.fromkeys(range(workers.schedule.stages), partial(differs_from, unsent))
    return any(workers.pool.gather(bool(unsent))) and any(from_each_rank(workers, checks))


def _new_draft(folder: Path) -> Path:
    """Inside the folder, so that moving a file out of it takes no time and no room."""
    folder.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=".unfinished-", dir=folder))


def _names_by_rank(workers: Workers, model: Any) -> dict[int, list[str]]:
    layout = workers.layout
    rank_of = ranks_of_layers(layout.parts, workers.schedule)
    tied = [[layout.names.own(name) for name in tie.names] for tie in layout.ties]
    names = defaultdict(list)
    for name in writing.names_to_save(model, tied):
        names[rank_of[layout.names.layer_number(name)]].append(name)
    return dict(sorted(names.items()))


def _tried(write: Callable[..., T], *arguments: Any) -> T | str:
    """A full disk must not end the workers, nor leave another process waiting. So an error is returned."""
    try:
        return write(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _result(answer: T | str, folder: Path) -> T:
    if isinstance(answer, str):
        raise OSError(f"Nothing was saved in {folder} ({answer}). The pipeline still has its weights.")
    return answer
