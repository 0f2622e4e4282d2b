"""The base class of judges that look up stored verdicts."""

from collections.abc import Callable, Iterable

from judge_core.errors import InputError
from judge_core.schema.item import Item
from judge_core.schema.verdict import Verdict
from judge_serve.judges.base import Judge


class LookupJudge(Judge):
    """A judge that has one stored verdict per item, and cannot judge any other item."""

    accepts_new_items = False
    batch_size = 100_000

    def _collect_verdicts(
        self, items: Iterable[Item], sample: int, look_up_verdict: Callable[[Item], Verdict]
    ) -> list[Verdict]:
        """Look up each of `items`, reporting all invalid verdicts in one `InputError`."""
        if sample:
            source = self.identity["file"]
            raise InputError(f"{source} stores one verdict per row, so it cannot be resampled.")
        verdicts, errors = [], []
        for item in items:
            try:
                verdicts.append(look_up_verdict(item))
            except InputError as error:
                errors.append(str(error))
        if errors:
            raise InputError.from_messages(errors)
        return verdicts
