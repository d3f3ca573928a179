"""The calls into Spark's planner, which PySpark does not wrap. Its objects are py4j's proxies."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from pyspark.sql import DataFrame, SparkSession

Proxy: TypeAlias = Any

_HOLDERS = "Exchange", "ReusedExchange", "Sort"


def items(sequence: Proxy) -> list[Proxy]:
    """Of a Scala `Seq`."""
    return [sequence.apply(index) for index in range(sequence.size())]


def ids(attributes: Proxy) -> list[int]:
    """A column keeps its id, which no other has, until it is renamed."""
    return [each.exprId().id() for each in items(attributes.toSeq())]


def walk(tree: Proxy) -> Iterator[Proxy]:
    """A plan or an expression."""
    yield tree
    for child in items(tree.children()):
        yield from walk(child)


def plan_of(frame: DataFrame) -> Proxy:
    return frame._jdf.queryExecution().analyzed()


def is_cached(frame: DataFrame) -> bool:
    """In whole or in part."""
    leaves = frame._jdf.queryExecution().withCachedData().collectLeaves()
    return any(leaf.nodeName() == "InMemoryRelation" for leaf in items(leaves))


def held_ids(frame: DataFrame) -> set[int]:
    """The columns that Spark would shuffle or sort. Its physical plan knows of broadcasts."""
    plan = frame._jdf.queryExecution().executedPlan()
    if plan.nodeName() == "AdaptiveSparkPlan":
        plan = plan.executedPlan()
    return {own for node in walk(plan) if node.nodeName() in _HOLDERS for own in ids(node.output())}


class Catalyst:
    """Makes plans and frames in one session."""

    def __init__(self, spark: SparkSession) -> None:
        self.spark, self._session = spark, spark._jsparkSession
        self._jvm: Proxy = spark._jvm
        self._sql = self._jvm.org.apache.spark.sql

    def frame_of(self, plan: Proxy) -> DataFrame:
        return DataFrame(self._sql.classic.Dataset.ofRows(self._session, plan), self.spark)

    def task_numbers(self, count: int, input_bytes: int | None) -> DataFrame:
        """One in each partition. Spark takes what is made of a range to be small, and would
        broadcast it; of an RDD it assumes nothing."""
        numbers = self.spark.range(count, numPartitions=count)
        small_bytes = self._session.sessionState().conf().autoBroadcastJoinThreshold()
        if input_bytes is not None and input_bytes <= small_bytes:
            return numbers
        rows, schema = numbers._jdf.toDF().javaRDD(), numbers._jdf.schema()
        return DataFrame(self._session.createDataFrame(rows, schema), self.spark)

    def with_clauses_inlined(self, frame: DataFrame) -> DataFrame:
        """As the optimizer would have them, so that columns can be followed through `WITH`."""
        plan = plan_of(frame)
        if all(node.nodeName() != "WithCTE" for node in walk(plan)):
            return frame
        batches = items(self._session.sessionState().optimizer().batches())
        for rule in (rule for batch in batches for rule in items(batch.rules())):
            if rule.ruleName().endswith(".InlineCTE"):
                return self.frame_of(rule.apply(plan))
        return frame

    def in_place_of(self, leaf: Proxy, frame: DataFrame) -> Proxy:
        """The frame's plan, with the ids that the rest of the query knows the leaf's columns by."""
        plan, catalyst = plan_of(frame), self._sql.catalyst
        aliases = [
            catalyst.expressions.Alias(
                *(new, old.name(), old.exprId(), old.qualifier()),
                *(self._jvm.scala.Some(old.metadata()), self._sequence([])),
            )
            for old, new in zip(items(leaf.output()), items(plan.output()), strict=True)
        ]
        return catalyst.plans.logical.Project(self._sequence(aliases), plan)

    def over(self, node: Proxy, children: Sequence[Proxy]) -> Proxy:
        """With other children, whose columns have the same ids but perhaps other types."""
        node = node.withNewChildren(self._sequence(children))
        by_id = getattr(getattr(self._sql.catalyst.expressions, "AttributeMap$"), "MODULE$")
        for columns in (child.output() for child in children):
            node = node.rewriteAttrs(by_id.apply(columns.zip(columns)))
        return node

    def _sequence(self, values: Sequence[Proxy]) -> Proxy:
        return self._jvm.PythonUtils.toSeq(list(values))
