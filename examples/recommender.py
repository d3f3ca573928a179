"""From a log of events to a recommender's training rows, by day, in a 512 MB process.

python examples/recommender.py events.parquet labels.parquet features.parquet training/
"""

import datetime
import sys

import spill


def training_rows(events: str, labels: str, features: str) -> spill.Plan:
    """The events come before the labels. A user's features change during them."""
    history = (
        spill.scan(events)
        .group_by("user")
        .aggregate(seen=("list", "item", {"order_by": "ts", "last": 50}))
    )
    return (
        spill.scan(labels)
        # What was known at the time, and nothing from after it.
        .join_asof(features, on="ts", by="user", tolerance=datetime.timedelta(days=30))
        .join(history, on="user", how="left")
        .with_columns(day="CAST(ts AS DATE)")
    )


if __name__ == "__main__":
    *inputs, output = sys.argv[1:]
    stats = training_rows(*inputs).write(output, partition_by="day", memory="300MB", ordered=False)
    print(f"{stats.rows:,} rows in {len(stats.files)} days")
