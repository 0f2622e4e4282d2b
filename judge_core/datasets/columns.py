"""Assignment of a table's columns to fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from judge_core.datasets.column_names import (
    ALIASES_BY_FIELD,
    ANNOTATION_FIELDS,
    FIELD_BY_ALIAS,
    FIELDS,
    format_names,
    get_field,
    is_rater_column,
    normalize_column_name,
)
from judge_core.datasets.expressions import ColumnExpression, compile_expression
from judge_core.datasets.limits import MAX_COLUMNS
from judge_core.datasets.values import to_json
from judge_core.errors import InputError
from judge_core.schema.rubric import Rubrics

NO_COLUMN = "none"
LABEL_COLUMN_HINT = (
    "--column label=COLUMN, and for yes/no, true/false or 1/0 their polarity, "
    "as in --label yes=pass --label no=fail"
)
_UNIQUE_FIELDS = ("input", "context", "reference", "response", "response_a", "response_b")
_CONVERSATION_ALIASES = ("messages", "conversation", "conversations")
# Each set identifies rows that `judge run` wrote. Files of format version 1 have no hashes.
_VERDICT_SIGNATURES = ({"source_label"}, {"item_hash", "rubric_hash"}, {"probs", "confidence"})


@dataclass
class LabelColumns:
    """The columns that annotate one rubric, or whichever rubric a row has.

    Attributes:
        gold: Candidates for the final label. More than one is an error when labels are read.
        raters: Columns of individual raters' labels.
        feedback: Columns of written critiques.
        is_explicit: Whether `--column` selected the label columns.
    """

    gold: list[str] = field(default_factory=list)
    raters: list[str] = field(default_factory=list)
    feedback: list[str] = field(default_factory=list)
    is_explicit: bool = False

    def __bool__(self) -> bool:
        return bool(self.gold or self.raters)


class ColumnMapping:
    """The field of each column in `names`: explicit options first, then aliases.

    Args:
        names: The row's column names, after conversion from a foreign format.
        raw_names: The names before that conversion, which options may also refer to.
        rubrics: Rubrics whose names identify label columns.
        columns: See `ReadOptions`.
        default_columns: See `ReadOptions`.

    Attributes:
        fields: Field to column name, or to a key of `expressions`.
        constants: Field to the value that an option gives to every row.
        expressions: Computed columns, by the option value that defines them.
        prompt_column: A second input column whose text precedes that of `fields["input"]`.
        disabled_fields: Fields that an option sets to `none`.
        resolved_options: The keys of `columns` whose columns are all present.
        extra_columns: Columns that no judge sees, kept in `Item.extra`.
        is_canonical: Whether the row has the form that this package writes.
        is_judge_output: Whether `label` holds a verdict of `judge run`.
    """

    def __init__(
        self,
        names: Sequence[str],
        raw_names: Sequence[str],
        rubrics: Rubrics,
        columns: Mapping[str, str],
        default_columns: Mapping[str, str],
    ) -> None:
        if len(names) > MAX_COLUMNS:
            raise InputError(f"there are over {MAX_COLUMNS:,} columns. Remove those not needed.")
        self.names, self._raw_names, self._rubrics = names, raw_names, rubrics
        self.fields: dict[str, str] = {}
        self.constants: dict[str, str] = {}
        self.expressions: dict[str, ColumnExpression] = {}
        self.labels = LabelColumns()
        self.labels_by_rubric: dict[str, LabelColumns] = {}
        self.prompt_column: str | None = None
        self.disabled_fields: set[str] = set()
        self.resolved_options: set[str] = set()
        self.is_canonical = "id" in names and "rubric" in names
        self.is_judge_output = self.is_canonical and any(
            signature.issubset(names) for signature in _VERDICT_SIGNATURES
        )
        self._unassigned = {name: normalize_column_name(name) for name in names}

        explicit_fields = self._assign_options(columns, default_columns)
        if self.is_judge_output:
            self._reserve_columns(["feedback", *set().union(*_VERDICT_SIGNATURES)])
        self._assign_rubric_columns(explicit_fields)
        if "labels" not in explicit_fields:
            self.labels.raters += self._reserve_columns(
                list(filter(is_rater_column, self._unassigned))
            )
        for field_name in FIELDS:
            self._assign_by_alias(field_name, is_explicit=field_name in explicit_fields)
        self.extra_columns = tuple(name for name in self._unassigned if name not in FIELDS)

    def _reserve_columns(self, names: Sequence[str]) -> list[str]:
        for name in names:
            self._unassigned.pop(name, None)
        return list(names)

    def _resolve_selector(self, selector: str) -> list[str | None]:
        """Return the column for each name or expression in `selector`, None where absent."""
        if selector in self.names:
            return [selector]
        all_names = {*self.names, *self._raw_names}
        is_raw_name = selector in self._raw_names
        expression = compile_expression(to_json(selector) if is_raw_name else selector, all_names)
        if expression:
            self.expressions[selector] = expression
            return [selector]
        for normalize in (lambda name: name.strip().casefold(), normalize_column_name):
            for name in self.names:
                if normalize(name) == normalize(selector) != "":
                    return [name]
        if "," not in selector:
            return [None]
        return [self._resolve_selector(part.strip())[0] for part in selector.split(",")]

    def _assign_options(
        self, columns: Mapping[str, str], default_columns: Mapping[str, str]
    ) -> set[str]:
        """Apply both mappings, and return the fields that must not be detected by alias."""
        for field_name, selector in columns.items():
            self._assign_option(field_name, selector, self._resolve_selector(selector))
        explicit_fields = set(columns)
        for field_name, selector in default_columns.items():
            if field_name in columns or not (field_name in FIELDS or field_name in self._rubrics):
                continue
            matches = self._resolve_selector(selector)
            if selector == NO_COLUMN or (all(matches) and selector not in columns.values()):
                self._assign_option(field_name, selector, matches)
                explicit_fields.add(field_name)
        return explicit_fields

    def _assign_option(self, field_name: str, selector: str, matches: list[str | None]) -> None:
        names = self._reserve_columns([name for name in matches if name is not None])
        if names and (field_name in ("label", "labels") or field_name not in FIELDS):
            target = self.labels if field_name in FIELDS else self._get_rubric_columns(field_name)
            is_raters = field_name == "labels" or len(matches) > 1
            (target.raters if is_raters else target.gold).extend(names)
            target.is_explicit = True
        elif len(matches) > 1 and names:
            raise InputError(f"--column {field_name} takes one column, got {selector!r}.")
        elif names:
            self.fields[field_name] = names[0]
        elif selector == NO_COLUMN:
            self.disabled_fields.add(field_name)
        elif (field_name == "rubric" and selector in self._rubrics) or (
            field_name.endswith("_source") and selector in ("human", "model")
        ):
            self.constants[field_name] = selector
        else:
            return
        if not names or all(matches):
            self.resolved_options.add(field_name)

    def _get_rubric_columns(self, rubric_name: str) -> LabelColumns:
        return self.labels_by_rubric.setdefault(rubric_name, LabelColumns())

    def _assign_rubric_columns(self, explicit_fields: set[str]) -> None:
        """Assign `tone`, `tone_score`, `tone_rater_1` and `tone_notes` to the rubric `tone`."""
        for rubric_name in sorted(self._rubrics, key=len, reverse=True):
            stem = normalize_column_name(rubric_name)
            for column, name in list(self._unassigned.items()):
                affix = name.removeprefix(f"{stem}_").removesuffix(f"_{stem}")
                is_reserved = name in FIELDS or FIELD_BY_ALIAS.get(name, "label") != "label"
                if not stem or is_reserved or (name != stem and affix == name):
                    continue
                is_gold = name == stem or affix in ("label", "score", "rating")
                if is_gold or is_rater_column(affix) or affix.isdigit():
                    if rubric_name not in explicit_fields:
                        target = self._get_rubric_columns(rubric_name)
                        (target.gold if is_gold else target.raters).append(column)
                    self._reserve_columns([column])
                elif get_field(affix) == "feedback":
                    self._get_rubric_columns(rubric_name).feedback += self._reserve_columns(
                        [column]
                    )

    def _assign_by_alias(self, field_name: str, is_explicit: bool) -> None:
        aliases = ALIASES_BY_FIELD[field_name]
        candidates = [column for column, name in self._unassigned.items() if name in aliases]
        candidates.sort(key=lambda column: aliases.index(self._unassigned[column]))
        names = [self._unassigned[column] for column in candidates]
        if field_name == "label":
            self._assign_label(candidates, names, is_explicit)
            return
        if field_name in ANNOTATION_FIELDS or field_name in self.disabled_fields:
            self._reserve_columns(candidates)
        if is_explicit or not candidates:
            return
        has_canonical_column = self.is_canonical and candidates[0] == field_name
        if names == ["input", "instruction"]:
            self.prompt_column = self._reserve_columns(candidates)[1]
        elif field_name == "input" and len(names) == 2 and names[1] in _CONVERSATION_ALIASES:
            self._reserve_columns(candidates)
            # In preference sets the conversation column repeats `chosen`.
            if "chosen" not in self.names:
                self.prompt_column = candidates.pop(0)
        elif len(names) > 1 and field_name in _UNIQUE_FIELDS and not has_canonical_column:
            raise InputError(
                f"the columns {format_names(candidates)} could each be the {field_name}. "
                f"Choose one with --column {field_name}=COLUMN."
            )
        self.fields[field_name] = self._reserve_columns(candidates[:1])[0]

    def _assign_label(self, candidates: list[str], names: list[str], is_explicit: bool) -> None:
        """Assign the gold label. Beside it, a column such as `verdict` stays an extra column."""
        is_exported = self.is_canonical and "group" in self.names and "labels" in self.names
        if names.count("label") == 1:
            candidates = candidates[:1]
        elif is_exported:
            candidates = []
        if not (is_explicit or self.labels.is_explicit):
            self.labels.gold += self._reserve_columns(candidates)

    def describe_missing(self, field_names: Sequence[str], *, needs_labels: bool) -> str:
        """Return the error message for a sheet that has no column for `field_names`.

        With `needs_labels` it also reports a missing label column, which saves the user a run.
        """
        options = " ".join(f"--column {name}=COLUMN" for name in field_names)
        hint = " (input=none if there is no input)" if "input" in field_names else ""
        has_labels = self.labels or any(self.labels_by_rubric.values()) or "labels" in self.fields
        label_hint = ""
        if needs_labels and not has_labels:
            label_hint = f" None was recognised as the label either: add {LABEL_COLUMN_HINT}."
        return (
            f"no column was recognised as the {' or the '.join(field_names)}. The columns are "
            f"{format_names(self.names)}. Choose with {options}{hint}.{label_hint}"
        )

    def describe_aliases(self) -> str | None:
        """Return a log message that lists the fields read from columns of another name."""
        assignments = [*self.fields.items(), *(("label", name) for name in self.labels.gold[:1])]
        aliases = [
            f"{field_name} from {column!r}"
            for field_name, column in assignments
            if normalize_column_name(column) != field_name
        ]
        if self.labels.raters:
            aliases.append(f"raters from {format_names(self.labels.raters)}")
        unused_columns = exclude_inserted_columns(self.extra_columns, self._rubrics)
        unused = f"; no judge sees {format_names(unused_columns)}" if unused_columns else ""
        return f"reading {', '.join(aliases)}{unused}." if aliases else None


def exclude_inserted_columns(names: Sequence[str], rubrics: Rubrics) -> list[str]:
    """Return the column `names` that none of `rubrics` inserts with `{{ NAME }}`."""
    inserted = {
        normalize_column_name(name) for rubric in rubrics.values() for name in rubric.variable_names
    }
    return [name for name in names if normalize_column_name(name) not in inserted]


def validate_column_options(columns: Mapping[str, str], rubrics: Rubrics) -> None:
    """Raise InputError if a key of `columns` is neither a field nor a name in `rubrics`."""
    if unknown := [name for name in columns if name not in FIELDS and name not in rubrics]:
        raise InputError(
            f"--column takes FIELD=COLUMN, and {format_names(unknown)} is not a field. "
            f"Use a rubric's name or one of: {', '.join(FIELDS)}."
        )
