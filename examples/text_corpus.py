"""From compressed JSON Lines of web pages to shuffled shards of tokens, in a 512 MB process.

python examples/text_corpus.py 'web/*.jsonl.zst' vocabulary.txt corpus/
"""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import spill


def token_ids(texts: pa.Array, known: pa.Array) -> pa.Array:
    """Each word's line in the vocabulary, or 0. Any tokenizer can take its place."""
    words = pc.split_pattern(texts, " ")
    return pa.ListArray.from_arrays(words.offsets, pc.index_in(words.values, known).fill_null(0))


def corpus(pages: str, vocabulary: str) -> spill.Plan:
    known = pa.array(Path(vocabulary).read_text().split())

    def tokenize(batch: pa.RecordBatch) -> dict[str, pa.Array]:
        return {"tokens": token_ids(batch["text"], known)}

    return (
        spill.scan(pages)
        .with_columns(text="lower(trim(text))")
        .filter("lang = 'en' AND length(text) >= 200")
        .distinct("text")
        .map_batches(tokenize, columns="text", schema=pa.schema({"tokens": pa.list_(pa.int32())}))
        # Every version of a page lands on the same side, today and in the next crawl.
        .with_columns(split="CASE WHEN stable_hash(url) % 100 = 0 THEN 'valid' ELSE 'train' END")
        .select("id", "url", "tokens", "split")
        .shuffle(seed=0)
    )


if __name__ == "__main__":
    pages, vocabulary, output = sys.argv[1:]
    plan = corpus(pages, vocabulary)
    stats = plan.write(output, partition_by="split", max_file_size="256MB", memory="300MB")
    print(f"{stats.rows:,} documents in {len(stats.files)} shards")
