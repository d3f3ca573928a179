"""The jobs that start from raw files, in each engine, and the check of what they give."""

import datetime
from pathlib import Path
from typing import Any

FOLDER_KEYS = {"corpus": "split", "recommender": "day"}
_CLEAN = """
    SELECT DISTINCT ON (text) id, url, text
    FROM (SELECT id, url, lang, lower(trim(text)) AS text FROM read_ndjson($a || '/*.zst'))
    WHERE lang = 'en' AND length(text) >= 200
"""
_SQL = {
    "convert": "FROM read_ndjson($a)",
    "corpus": f"""
        SELECT id, url, tokenize(text) AS tokens,
            CASE WHEN hash(url) % 100 = 0 THEN 'valid' ELSE 'train' END AS split
        FROM ({_CLEAN}) ORDER BY random()
    """,
    "recommender": """
        SELECT l.*, if(l.ts - f.ts <= INTERVAL 30 DAY, profile, NULL) AS profile,
            if(l.ts - f.ts <= INTERVAL 30 DAY, age, NULL) AS age, seen, l.ts::DATE AS day
        FROM read_parquet($b) l
        ASOF LEFT JOIN read_parquet($c) f ON l.user = f.user AND l.ts >= f.ts
        LEFT JOIN (
            SELECT "user", list_reverse(max_by(item, ts, 50)) AS seen
            FROM read_parquet($a) GROUP BY 1
        ) h ON l.user = h.user
    """,
}
# What every engine must agree on. Which of two equal texts is kept, and each hash, are its own.
_COMPARED = {
    "convert": "*",
    "corpus": "tokens::INT[]",
    "recommender": '"user", ts, item, clicked, profile, age, seen, day',
}


def in_spill(operation: str, inputs: list[str]) -> Any:
    import spill
    from examples.recommender import training_rows
    from examples.text_corpus import corpus

    return {"convert": spill.scan, "corpus": corpus, "recommender": training_rows}[operation](
        *inputs
    )


def in_duckdb(connection: Any, operation: str, inputs: list[str]) -> str:
    """Returns the query."""
    query = _SQL[operation]
    for name, path in zip("abc", inputs, strict=False):
        query = query.replace(f"${name}", "'{}'".format(path.replace("'", "''")))
    if operation == "corpus":
        import pyarrow as pa

        from examples.text_corpus import token_ids

        # A join of the words is three times as slow as this, and a cast to an enum far slower.
        known = pa.array(Path(inputs[1]).read_text().split())
        connection.create_function(
            "tokenize",
            lambda texts: token_ids(texts.combine_chunks(), known),
            [str],
            "INT[]",
            type="arrow",
        )
    return query


def in_polars(operation: str, inputs: list[str]) -> Any:
    import polars as pl

    if operation == "convert":
        return pl.scan_ndjson(inputs[0])
    if operation == "corpus":
        word, text = pl.Enum(Path(inputs[1]).read_text().split()), pl.col("text")
        number = pl.element().cast(word, strict=False).to_physical().cast(pl.Int32).fill_null(0)
        is_valid = pl.col("url").hash() % 100 == 0
        return (
            pl.scan_ndjson(f"{inputs[0]}/*.zst")
            .with_columns(text.str.strip_chars(" ").str.to_lowercase())
            .filter(pl.col("lang") == "en", text.str.len_chars() >= 200)
            .unique("text")
            .select(
                "id",
                "url",
                tokens=text.str.split(" ").list.eval(number),
                split=pl.when(is_valid).then(pl.lit("valid")).otherwise(pl.lit("train")),
            )
            .sort(pl.col("id").hash(1))
        )
    events, labels, features = map(pl.scan_parquet, inputs)
    history = events.group_by("user").agg(seen=pl.col("item").sort_by("ts").tail(50))
    within = {"tolerance": datetime.timedelta(days=30), "check_sortedness": False}
    return (
        labels.sort("ts")
        .join_asof(features.sort("ts"), on="ts", by="user", **within)
        .join(history, on="user", how="left")
        .with_columns(day=pl.col("ts").dt.date())
    )


class ExpectedOfRawJob:
    """The count of rows and the sum of their hashes, by DuckDB with all the memory it wants."""

    def __init__(self, operation: str, inputs: list[Path]) -> None:
        import duckdb

        self._operation, self._connection = operation, duckdb.connect()
        query = in_duckdb(self._connection, operation, list(map(str, inputs)))
        self._digest = self._digest_of(self._connection.sql(query))

    def _digest_of(self, rows: Any) -> tuple[int, int]:
        compared = rows.project(_COMPARED[self._operation])
        return compared.query("c", "SELECT count(*), sum(hash(c)) FROM c").fetchall()[0]

    def problem_with(self, output: Path, keeps_nulls: bool = True) -> str | None:
        files = f"{output}/*/*.parquet" if output.is_dir() else str(output)
        rows = self._connection.read_parquet(files, hive_partitioning=True)
        if self._digest_of(rows) != self._digest:
            return "has wrong rows"
        if self._operation != "corpus":
            return None
        on_both_sides = "SELECT url FROM r GROUP BY url HAVING count(DISTINCT split) > 1"
        if rows.query("r", on_both_sides).fetchall():
            return "has a URL on both sides of its split"
        ids = rows.filter("split = 'train'").project("id").fetchnumpy()["id"]
        return None if 0.45 < (ids[1:] > ids[:-1]).mean() < 0.55 else "is not shuffled"
