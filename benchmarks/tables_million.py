"""Benchmark a synthetic table of 1,000,000 rows: read time, and test error and training time compared with LightGBM.

python benchmarks/tables_million.py read
python benchmarks/tables_million.py train [OVERRIDES]
python benchmarks/tables_million.py lightgbm
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

# Thresholds, products, a sinusoid and categorical effects with up to 6,561 levels. Most columns are noise.
LOGIT_SQL = """
    (number0 - 500) / 300 + (number1 - 500) * (number2 - 500) / 60000 + sin(number3 / 100)
    + 1.5 * (number4 > 700 and number5 < 400)::int - abs(number6 - number7) / 300 + 0.7 * (count0 = 'NA')::int
    + (hash(category2) % 100 / 50 - 1) * (number8 - 500) / 250 + (hash(category1, category3) % 100 / 50 - 1)
    + (hash(category5) % 100 / 50 - 1) + (hash(category8) % 100 / 50 - 1) + 0.5 * (isodow(day) > 5)::int
"""


def generate_table(path):
    columns = [f"random() * 1000 as number{index}" for index in range(35)]
    columns += [f"if(random() < 0.1, 'NA', floor(random() * 500)::int::text) as count{index}" for index in range(4)]
    columns += [f"'level' || floor(random() * {3**index})::int as category{index}" for index in range(1, 10)]
    columns += ["date '2020-01-01' + (random() * 1500)::int as day"]
    with duckdb.connect(config={"threads": 1}) as database:
        database.sql("select setseed(0)").fetchall()
        database.sql(f"create table inputs as select {', '.join(columns)} from range(1000000)")
        database.sql(f"select *, random() < 1 / (1 + exp(-({LOGIT_SQL}))) as target from inputs").write_csv(str(path))


def time_subprocess(*arguments):
    """Run Python with `arguments`, and print its wall time, CPU time and peak memory."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_memory_gib = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"Including imports: {seconds:.1f} s, {cpu_seconds:.1f} CPU s, {peak_memory_gib:.2f} GiB")


def benchmark_reading(path):
    time_subprocess("-c", "import sys, mlplab; mlplab.TableDataModule(sys.argv[1], 'target').schema", path)


def benchmark_training(path, overrides):
    with tempfile.TemporaryDirectory() as directory:
        required_overrides = [f"data.path={path}", "data.target=target", f"hydra.run.dir={directory}/run"]
        time_subprocess("-m", "mlplab", "train", "data=table", *required_overrides, *overrides)
        metrics = json.loads(Path(directory, "run", "result.json").read_bytes())["metrics"]
    print("1 - AUROC:", {split: 1 - metrics[f"{split}/auroc"] for split in ("val", "test")})


def benchmark_lightgbm(path):
    from tables_peers import evaluate_peer

    import mlplab

    print("1 - AUROC and CPU seconds:", evaluate_peer("lightgbm", mlplab.TableDataModule(path, "target")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["read", "train", "lightgbm"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--file", type=Path, default=Path("outputs/million.csv"), help="generated if it does not exist")
    arguments = parser.parse_args()

    if not arguments.file.exists():
        arguments.file.parent.mkdir(parents=True, exist_ok=True)
        generate_table(arguments.file)
    print(f"1,000,000 rows by 50 columns, {arguments.file.stat().st_size / 1e6:.0f} MB of CSV")

    match arguments.benchmark:
        case "read":
            benchmark_reading(arguments.file)
        case "train":
            benchmark_training(arguments.file, arguments.overrides)
        case "lightgbm":
            benchmark_lightgbm(arguments.file)


if __name__ == "__main__":
    main()
