"""Each query gives what plain Spark gives, and packs just the columns that are listed."""

import inspect

import pytest

import spill
from support.spark import MARKS, check, fates, packed, pyspark

pytestmark = MARKS
f, Window = pyspark.sql.functions, pyspark.sql.Window
ALL = "tokens meta tags"


def by_key():
    return Window.partitionBy("key").orderBy("id")


def self_join(docs):
    left, right = docs.alias("a"), docs.alias("b")
    joined = left.join(right, f.col("a.id") == f.col("b.key"))
    return joined.select("a.tokens", f.size("b.tokens").alias("n"), "b.meta")


def in_sql(text):
    return lambda docs, vectors: docs.sparkSession.sql(text, docs=docs, vectors=vectors)


def joined(how):
    return lambda docs, vectors: docs.join(vectors, "id", how)


CARRYING = {
    "repartition and sort": (lambda docs: docs.repartition("key").sortWithinPartitions("id"), ALL),
    "round robin": (lambda docs: docs.repartition(4), ALL),
    "by range": (lambda docs: docs.repartitionByRange(3, "id"), ALL),
    "a shuffle": (lambda docs: docs.orderBy(f.rand()), ALL),
    "aliases": (
        lambda docs: docs.select(f.col("tokens").alias("a.b"), "id", "tokens").toDF("x", "y.", "z"),
        "tokens",
    ),
    "swapped names": (
        lambda docs: docs.select(f.col("tokens").alias("meta"), f.col("meta").alias("tokens")),
        "tokens meta",
    ),
    "a filter": (lambda docs: docs.filter("key > 2 and lang = 'en'").drop("meta"), "tokens tags"),
    "a computed column": (lambda docs: docs.withColumn("key", f.col("key") * 2), ALL),
    "inner join": (joined("inner"), f"{ALL} | vector"),
    "left join": (joined("left"), f"{ALL} | vector"),
    "right join": (joined("right"), f"{ALL} | vector"),
    "full join": (joined("full"), f"{ALL} | vector"),
    "semi join": (joined("semi"), f"{ALL} |"),
    "anti join": (joined("anti"), f"{ALL} |"),
    "cross join": (
        lambda docs, vectors: docs.filter("id < 3").crossJoin(vectors.select("vector")),
        f"{ALL} | vector",
    ),
    "a filter on the missing side": (
        lambda docs, vectors: vectors.join(docs, "id", "left").filter("lang is null"),
        f"vector | {ALL}",
    ),
    "a union": (
        lambda docs: docs.filter("key = 1").union(docs.filter("key = 2")),
        f"{ALL} | {ALL}",
    ),
    "a window": (lambda docs: docs.withColumn("n", f.row_number().over(by_key())), ALL),
    "a filter after a window": (
        lambda docs: docs.withColumn("n", f.row_number().over(by_key())).filter("id > 50"),
        ALL,
    ),
    "a filter after a limit": (lambda docs: docs.orderBy("id").limit(30).filter("key > 2"), ALL),
    "duplicates by a key": (lambda docs: docs.dropDuplicates(["id"]), ALL),
    "a join to an aggregate": (
        lambda docs: docs.join(docs.groupBy("key").count(), "key"),
        f"{ALL} |",
    ),
    "a count inside": (
        lambda docs: docs.filter("key > 3").withColumn("n", f.lit(docs.count())),
        ALL,
    ),
    "SQL": (
        in_sql("select d.id, tokens, vector from {docs} d join {vectors} v on d.id = v.id"),
        "tokens | vector",
    ),
    "WITH": (
        in_sql(
            "with d as (select id, key, tokens from {docs} where id between 5 and 90) "
            "select a.tokens as x, b.tokens as y from d a join d b on a.key = b.id, {vectors} v "
            "where v.id = 70"
        ),
        "tokens | tokens |",
    ),
    "a subquery": (
        in_sql(
            "select * from {docs} d where exists "
            "(select 1 from {vectors} v where v.id = d.id and size(v.vector) > size(d.tokens))"
        ),
        "meta tags",
    ),
}
READING = {
    "a nested sort key": (lambda docs: docs.orderBy("tokens", "id").limit(40), "meta tags"),
    "a nested partition key": (lambda docs: docs.repartition("meta"), "tokens tags"),
    "a nested join key": (
        lambda docs: docs.join(docs.select("tokens").distinct(), "tokens"),
        "meta tags |",
    ),
    "distinct": (lambda docs: docs.select("tokens", "meta").distinct(), ""),
    "all duplicates": (lambda docs: docs.select("key", "tokens").dropDuplicates(), ""),
    "except": (
        lambda docs: docs.select("tokens").exceptAll(docs.filter("id < 9").select("tokens")),
        "|",
    ),
    "a UDF": (
        lambda docs: docs.withColumn("n", f.udf(lambda t: len(t or ()), "int")("tokens")),
        "meta tags",
    ),
    "mapInArrow": (lambda docs: docs.mapInArrow(lambda batches: batches, docs.schema), ""),
    "explode": (lambda docs: docs.withColumn("token", f.explode("tokens")), "meta tags"),
    "a field of a struct": (lambda docs: docs.withColumn("s", docs.meta.source), "tokens tags"),
    "a key of a map": (lambda docs: docs.filter(f.size(docs.tags["t0"]) > 0), "tokens meta"),
    "a test for null": (lambda docs: docs.filter("tokens is not null"), "meta tags"),
    "a test for an outer join's null": (
        lambda docs, vectors: docs.join(vectors, "id", "left").filter("vector is null"),
        f"{ALL} |",
    ),
    "a read under another name": (
        lambda docs: docs.withColumn("t", docs.tokens).repartition(2).filter("size(t) > 1"),
        "meta tags",
    ),
    "a read that is dropped": (
        lambda docs: docs.withColumn("n", f.size("tags")).drop("n"),
        "tokens meta",
    ),
    "a self-join": (self_join, "tokens | meta"),
    "a new struct": (lambda docs: docs.select(f.struct("tokens").alias("s"), "meta"), "meta"),
    "an aggregate": (lambda docs: docs.groupBy("key").agg(f.max("tokens").alias("most")), ""),
    "lag": (lambda docs: docs.withColumn("before", f.lag("tokens").over(by_key())), "meta tags"),
    "a union with a read": (
        lambda docs: docs.union(docs.filter("size(tokens) = 1")),
        "meta tags | meta tags",
    ),
    "a union with a computed column": (
        lambda docs: docs.union(docs.withColumn("tokens", f.array("id"))),
        "meta tags | meta tags",
    ),
    "a union that widens": (
        lambda docs, vectors: docs.select("id", "tokens").union(vectors),
        "|",
    ),
    "a union with missing columns": (
        lambda docs, vectors: docs.unionByName(vectors, allowMissingColumns=True),
        "|",
    ),
    "a file's name": (lambda docs: docs.withColumn("file", f.input_file_name()), ""),
}


def inputs_of(query, tables):
    return {name: tables[name] for name in inspect.signature(query).parameters}


@pytest.mark.parametrize("name", CARRYING | READING)
@pytest.mark.sampled(11)
def test_a_query(spark, tables, tmp_path, name):
    query, expected = (CARRYING | READING)[name]
    assert packed(check(spark, query, tmp_path / "out", **inputs_of(query, tables))) == expected


@pytest.mark.slow
def test_a_sort_keeps_its_order(spark, tables, tmp_path):
    def query(docs):
        return docs.orderBy(f.desc("id"))

    job = check(spark, query, tmp_path / "out", is_ordered=True, lazy="auto", docs=tables["docs"])
    assert packed(job) == ALL
    job.write(tmp_path / "one.parquet")
    for name in "out", "one.parquet":
        assert spill.scan(tmp_path / name).head(200)["id"].to_pylist() == list(range(120))[::-1]


@pytest.mark.slow
def test_both_sides_of_a_self_join_keep_their_names(spark, tables):
    def query(docs):
        return docs.join(docs, "id")

    job = check(spark, query, None, docs=tables["docs"])
    assert packed(job) == f"{ALL} | {ALL}"
    with pytest.raises(spill.PlanError, match="a name of its own"):
        job.write("never")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (lambda docs: docs.filter("key > 1"), ""),
        (lambda docs: docs.coalesce(1), ""),
        (lambda docs: docs.orderBy("id").limit(5), ""),
        (lambda docs, vectors: docs.join(f.broadcast(vectors), "id"), "|"),
        (lambda docs, vectors: docs.join(vectors, "id"), f"{ALL} | vector"),
        (
            lambda docs, vectors: docs.join(vectors.repartition(2).hint("broadcast"), "id"),
            "| vector",
        ),
        (
            lambda docs: docs.select(f.col("meta").alias("m"), "id").sortWithinPartitions("id"),
            "meta",
        ),
    ],
)
def test_auto_packs_only_what_is_shuffled_or_sorted(spark, tables, query, expected):
    assert packed(spill.spark.lazy(spark, query, **inputs_of(query, tables))) == expected
    assert not packed(
        spill.spark.lazy(spark, query, lazy="never", **inputs_of(query, tables))
    ).strip("| ")


def test_explain_gives_each_fate_and_its_reason(spark, tables):
    def query(docs):
        return docs.filter("key > 2").orderBy("meta").select("id", "tokens")

    assert fates(spill.spark.lazy(spark, query, docs=tables["docs"])) == [
        (
            "docs: read by spill, where key > 2",
            {
                "id": ["eager", "not nested"],
                "key": ["eager", "read by a filter"],
                "lang": ["dropped", "not needed, so never read"],
                "score": ["dropped", "not needed, so never read"],
                "tokens": ["lazy", "only carried, so packed as it is read and decoded at the end"],
                "meta": ["eager", "compared by a sort"],
                "tags": ["dropped", "not needed, so never read"],
            },
        )
    ]


@pytest.mark.parametrize(
    ("condition", "scanned"),
    [
        ("score > 0.5", "score > 0.5"),
        ("key >= 3L and 5 > key", "key >= 3, where key < 5"),
        ("lang in ('en', 'it\\'s')", "lang IN ('en', \"it's\")"),
        ("score = 0", "score = 0.0"),
        ("score <= double('nan')", ""),
        ("key is null", "key IS NULL"),
        ("key < 5000000000", ""),
        ("key = 1 or key = 2", ""),
        ("try_cast(score as int) = 0", ""),
        ("lang = 'EN' collate utf8_lcase", ""),
        ("key in (1, null)", ""),
        ("id between 3 and 9", "id >= 3, where id <= 9"),
        ("score between 0.25 and '0.75'", ""),
        ("lang between 'd' and 'f'", "lang >= 'd', where lang <= 'f'"),
    ],
)
@pytest.mark.sampled(11)
def test_simple_filters_reach_the_scan_and_drop_no_row(spark, tables, condition, scanned):
    job = check(spark, lambda docs: docs.filter(condition), None, docs=tables["docs"])
    assert fates(job)[0][0] == "docs: read by spill" + f", where {scanned}" * bool(scanned)


@pytest.mark.slow
def test_what_spark_has_cached_is_left_to_it(spark, tables):
    job = spill.spark.lazy(spark, lambda docs: docs.cache().repartition(2), docs=tables["docs"])
    spark.catalog.clearCache()
    assert fates(job)[0][1]["tokens"] == [
        "eager",
        "not packed, as Spark has part of the query cached",
    ]


def test_bad_arguments(spark, tables):
    with pytest.raises(TypeError, match="must return a DataFrame, not int"):
        spill.spark.lazy(spark, lambda docs: 1, docs=tables["docs"])
    with pytest.raises(spill.InputNotFoundError, match="nowhere"):
        spill.spark.lazy(spark, lambda docs: docs, docs="nowhere")
    with pytest.raises(ValueError, match="lazy must be one of"):
        spill.spark.lazy(spark, lambda: None, lazy="yes")
