"""Plans on a Dask cluster. Only `clients`, `driver` and `worker` import Dask."""
