import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spill
from support.plans import workload
from support.spark import MARKS, packed, pyspark, rows_of

pytestmark = MARKS
f = pyspark.sql.functions


def spread(docs):
    return docs.repartition(2)


def failing(attempts):
    """Its tasks fail at their end, when the task that writes has had most of their rows."""

    def query(docs):
        @f.udf("long", useArrow=False)
        def checked(number):
            if number == 119 and pyspark.TaskContext.get().attemptNumber() < attempts:
                time.sleep(1)
                raise RuntimeError("a bad row")
            return number

        rows = docs.repartition(2).sortWithinPartitions("id")
        return rows.withColumn("id", checked.asNondeterministic()("id"))

    return query


@pytest.fixture
def tiny_batches(spark):
    settings = "execution.arrow.maxRecordsPerBatch", "execution.python.udf.maxRecordsPerBatch"
    for name in settings:
        spark.conf.set(f"spark.sql.{name}", "5")
    yield
    for name in settings:
        spark.conf.unset(f"spark.sql.{name}")


@pytest.mark.usefixtures("tiny_batches")
@pytest.mark.slow
def test_a_task_that_is_retried_leaves_no_row_twice(spark, tables, tmp_path):
    job = spill.spark.lazy(spark, failing(1), docs=tables["docs"])
    assert packed(job)
    assert job.write(tmp_path / "out", max_file_size=1).rows == 120
    assert sorted(pq.read_table(tmp_path / "out")["id"].to_pylist()) == list(range(120))
    assert os.listdir(tmp_path) == ["out"]
    assert all(name.startswith("part-") for name in os.listdir(tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.parametrize("lazy", ["auto", "never"])
def test_a_failed_job_leaves_the_old_output(spark, tables, tmp_path, lazy):
    spill.scan(tables["vectors"]).write(f"{tmp_path}/out/")
    job = spill.spark.lazy(spark, failing(9), lazy=lazy, docs=tables["docs"])
    with pytest.raises(Exception, match="a bad row"):
        job.write(tmp_path / "out", overwrite=True)
    assert os.listdir(tmp_path) == ["out"]
    assert pq.read_table(tmp_path / "out").column_names == ["id", "vector"]


def test_outputs_that_are_refused_before_any_work(spark, tables, tmp_path):
    job = spill.spark.lazy(spark, failing(9), docs=tables["docs"])
    (tmp_path / "out.parquet").touch()
    with pytest.raises(spill.OutputExistsError):
        job.write(tmp_path / "out.parquet")
    with pytest.raises(spill.OutputError, match="would replace the input"):
        job.write(tables["docs"], overwrite=True)
    with pytest.raises(spill.PlanError, match="Did you mean 'lang'"):
        job.write(tmp_path / "out", partition_by="langs")


@pytest.mark.slow
@pytest.mark.parametrize("lazy", ["auto", "never"])
def test_partitions_formats_and_no_rows(spark, tables, tmp_path, lazy):
    def query(docs, vectors):
        return docs.join(vectors, "id", "left").select("id", "vector", "tokens", "lang")

    plain = query(**{name: spark.read.parquet(str(path)) for name, path in tables.items()})
    job = spill.spark.lazy(spark, query, lazy=lazy, **tables)
    stats = job.write(tmp_path / "hive", partition_by="lang", compression="zstd")
    assert rows_of(spark.read.parquet(str(tmp_path / "hive"))) == rows_of(plain)
    assert stats.output_bytes == sum(map(os.path.getsize, stats.files))
    job.write(tmp_path / "rows", format="spill")
    stored = spill.scan(tmp_path / "rows").sort("id").head(200).to_pylist()
    assert stored == [row.asDict() for row in plain.orderBy("id").collect()]

    job = spill.spark.lazy(
        spark, lambda **given: query(**given).filter("id < 0"), lazy=lazy, **tables
    )
    assert job.write(tmp_path / "none").rows == 0
    assert spark.read.parquet(str(tmp_path / "none")).schema == plain.schema


@pytest.mark.slow
def test_spark_reads_the_folders_as_it_reads_its_own(spark, tables, tmp_path):
    def query(docs):
        word = "element_at(array('', 'é/ü', 'a=b%', 'NULL', null), int(id % 5) + 1) as word"
        return docs.selectExpr("tokens", word, "timestamp_seconds(id % 2) as at").repartition(2)

    keys = ["word", "at"]
    spill.spark.lazy(spark, query, docs=tables["docs"]).write(tmp_path / "ours", partition_by=keys)
    query(spark.read.parquet(str(tables["docs"]))).write.parquet(
        f"{tmp_path}/own", partitionBy=keys
    )
    ours, own = (spark.read.parquet(f"{tmp_path}/{name}") for name in ("ours", "own"))
    assert (ours.schema, rows_of(ours)) == (own.schema, rows_of(own))


@pytest.mark.slow
def test_a_task_keeps_its_limit(spark, tmp_path):
    pq.write_table(table := workload("nested", 400), tmp_path / "in.parquet")
    job = spill.spark.lazy(spark, spread, memory="128MB", docs=tmp_path / "in.parquet")
    stats = job.write(tmp_path / "one.parquet")
    assert (stats.rows, stats.values_decoded) == (len(table), 4 * len(table))
    assert stats.peak_memory_bytes < stats.memory_limit_bytes == 128e6 < table.nbytes / 2
    job = spill.spark.lazy(spark, spread, memory="1MB", docs=tmp_path / "in.parquet")
    with pytest.raises(Exception, match="the memory limit of 1MB is too small"):
        job.write(tmp_path / "out")


def test_a_task_that_was_given_up_on_cannot_write_into_the_output(tmp_path):
    from spill.api.outputs import destination_of
    from spill.api.plan import node_of
    from spill.execution.program import new_job
    from spill.formats.writing import FileOptions
    from spill.planner.planning import make_blueprint
    from spill.runtime.options import RunOptions

    node, options = node_of(pa.table({"n": [1]})), {"max_file_size": None, "overwrite": False}
    destination = destination_of(
        node, f"{tmp_path}/out/", None, None, FileOptions(), sync=False, **options
    )

    def attempt(staging):
        program = make_blueprint(node).program()
        with new_job(program.last, RunOptions(memory="64MB")) as job:
            return program.stage(job, destination, staging, 0), program.encoder_for(destination)

    with destination.staging() as staging:
        attempt(staging)
        destination.publish_chosen(*attempt(staging))
        attempt(staging)
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "out")) == (["out"], ["part-00000.parquet"])
