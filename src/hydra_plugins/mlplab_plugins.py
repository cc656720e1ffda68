"""Hydra discovers only plugins that are defined under `hydra_plugins`, and imports them on every startup."""

from mlplab.launch import launchers, slurm, sweepers


class PackedLauncher(launchers.PackedLauncher):
    pass


class SlurmLauncher(slurm.SlurmLauncher):
    pass


class GridSweeper(sweepers.GridSweeper):
    pass


class SearchSweeper(sweepers.SearchSweeper):
    pass
