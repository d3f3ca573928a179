"""Spark's analysed plan, as what each of its nodes does with columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from spill.spark.conditions import Condition, conditions_in
from spill.spark.jvm import Proxy, ids, items, walk

# These read just the columns that they name, and any other that they give is unchanged.
_READING = {
    "Project": "read by an expression",
    "Filter": "read by a filter",
    "Join": "compared by a join",
    "Sort": "compared by a sort",
    "RepartitionByExpression": "hashed or compared by a repartition",
    "RebalancePartitions": "hashed by a repartition",
    "Deduplicate": "de-duplicated on",
    "Window": "read by a window",
    "Aggregate": "read by an aggregate",
    "Generate": "exploded",
}
_WRAPPERS = "SubqueryAlias", "View", "ResolvedHint", "Repartition", "Union"
_PICKERS = "GlobalLimit", "LocalLimit", "Offset", "Sample"
_COMPARING_ROWS = "Distinct", "Intersect", "Except"
# A filter after one of these could as well come before it.
_LETTING_FILTERS_BY = (
    *("Project", "Filter", "Sort", "RepartitionByExpression", "RebalancePartitions"),
    *_WRAPPERS,
)
_FILTERED_SIDES = {
    **dict.fromkeys(["INNER", "CROSS"], (0, 1)),
    **dict.fromkeys(["LEFT OUTER", "LEFT SEMI", "LEFT ANTI"], (0,)),
    "RIGHT OUTER": (1,),
}
_FILE_FUNCTIONS = "InputFileName", "InputFileBlockStart", "InputFileBlockLength"


@dataclass(eq=False)
class Step:
    node: Proxy
    inputs: Sequence["Step"]
    output: Sequence[int]
    """The ids of its columns."""
    reads: set[int] = field(default_factory=set)
    how_it_reads: str = ""
    origins: list[dict[int, int]] = field(default_factory=list)
    """For each input: from a column that it gives unchanged, to the one that it was there."""
    conditions: Sequence[Condition] = ()
    filtered_inputs: Sequence[int] = ()
    """Those to which a later filter could be moved."""
    is_union: bool = False

    def walk(self) -> Iterator["Step"]:
        yield self
        for step in self.inputs:
            yield from step.walk()


def step_of(node: Proxy, children: Sequence[Step]) -> Step:
    kind, step = node.nodeName(), Step(node, children, ids(node.output()))
    given = set(step.output)
    step.origins = [{own: own for own in each.output if own in given} for each in children]
    if kind == "Project":
        _follow_aliases(step)
    elif kind == "Union":
        step.origins = [dict(zip(step.output, each.output, strict=True)) for each in children]
        step.is_union = True
    elif kind in _READING:
        step.reads = set(ids(node.references()))
    elif kind not in (*_WRAPPERS, *_PICKERS):
        step.reads = {own for each in children for own in each.output}
    unknown = f"passes {kind}, which spill does not know"
    step.how_it_reads = _READING.get(kind, "compared whole" if kind in _COMPARING_ROWS else unknown)

    if kind == "Filter":
        step.conditions = list(conditions_in(node.condition()))
    if node.deterministic():  # Or other rows would get other numbers.
        if kind == "Join":
            step.filtered_inputs = _FILTERED_SIDES.get(node.joinType().sql(), ())
        elif kind in _LETTING_FILTERS_BY:
            step.filtered_inputs = range(len(children))
    return step


def asks_for_files(step: Step) -> bool:
    """Whether it calls a function that only Spark's own reader can answer."""
    expressions = [] if step.node.deterministic() else items(step.node.expressions())
    return any(part.nodeName() in _FILE_FUNCTIONS for each in expressions for part in walk(each))


def _follow_aliases(step: Step) -> None:
    (origins,) = step.origins
    for own, expression in zip(step.output, items(step.node.projectList()), strict=True):
        value = expression.child() if expression.nodeName() == "Alias" else expression
        if value.nodeName() == "AttributeReference":
            origins[own] = value.exprId().id()
        else:
            origins.pop(own, None)
            step.reads.update(ids(value.references()))
