"""Plans on a Dask cluster. Only `driver` and `worker` import Dask."""
