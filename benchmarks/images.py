"""Benchmark training on an image directory: startup with a cold and a warm cache, scaling to 10× the image count,
and the time of an augmented epoch compared with torchvision.

python benchmarks/images.py [--images 2000] [--photos DIRECTORY]

The images are 500×375 JPEG files of random noise, or copies of the JPEG files under --photos.
"""

import argparse
import io
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

from timing import measure_script

EPOCH_COUNT, BATCH_SIZE = 5, 64


def generate_jpeg(seed):
    import numpy as np
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (36, 48, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize((500, 375)).save(buffer, "JPEG")
    return buffer.getvalue()


def write_images(directory, image_count, photo_directory):
    if photo_directory:
        contents = map(Path.read_bytes, sorted(photo_directory.rglob("*.jpg"))[:image_count])
    else:
        contents = map(generate_jpeg, range(100))

    for index, content in zip(range(image_count), itertools.cycle(contents)):
        class_directory = directory / str(index % 2)
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index}.jpg").write_bytes(content + b"%d" % index)  # the suffix makes each file unique


def train_with_mlplab(image_directory):
    """Train with the defaults. Epoch time is measured between first steps, so it includes validation."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    # Import the lazily loaded modules now, to exclude them from the measurement.
    import mlplab.api
    import mlplab.engine.runner
    import mlplab.readers.images.datamodule

    start, step_times = time.perf_counter(), []
    register_optimizer_step_pre_hook(lambda *_: step_times.append(time.perf_counter()))
    overrides = ["trainer.accelerator=cpu", f"trainer.max_epochs={EPOCH_COUNT}", "data.test_size=0", "figures=false"]
    with tempfile.TemporaryDirectory() as directory:
        mlplab.train("data=image_folder", f"data.path={image_directory}", f"hydra.run.dir={directory}/run", *overrides)

    epoch_starts = step_times[:: len(step_times) // EPOCH_COUNT]
    print("\nstartup_seconds", step_times[0] - start, "total_seconds", time.perf_counter() - start)
    print("epoch_seconds", statistics.median(later - earlier for earlier, later in itertools.pairwise(epoch_starts)))


def train_with_torchvision(image_directory):
    """Train an MLP with the same image count and similar augmentation, without validation or checkpoints."""
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, random_split
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import InterpolationMode, v2

    affine = v2.RandomAffine(10, (0.05, 0.05), (0.9, 1.1), interpolation=InterpolationMode.BILINEAR)
    transforms = [v2.Resize((32, 32)), affine, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    dataset, _ = random_split(ImageFolder(image_directory, v2.Compose(transforms)), [0.85, 0.15])
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=2, persistent_workers=True)

    layers = [(nn.Linear(*widths), nn.LayerNorm(widths[1]), nn.GELU()) for widths in [(3072, 256), (256, 128)]]
    network = nn.Sequential(nn.Flatten(), *itertools.chain(*layers), nn.Linear(128, 2))
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    torch.set_num_threads(1)  # the DataLoader workers need the other cores

    epoch_seconds = []
    for _ in range(EPOCH_COUNT - 1):
        start = time.perf_counter()
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs), targets).backward()
            optimizer.step()
        epoch_seconds.append(time.perf_counter() - start)
    print("epoch_seconds", statistics.median(epoch_seconds))


def run_benchmark(image_count, photo_directory):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MLPLAB_CACHE"] = f"{directory}/cache"
        print(f"{'images':>8} {'run':<7} {'first step':>10} {'epoch':>9} {'total':>9} {'memory':>9}  (after imports)")
        measurements = {}
        for count in (image_count, 10 * image_count):
            write_images(Path(directory, str(count)), count, photo_directory)
            for label in ("first", "second"):
                measurement = measure_script("images.py", "--train-mlplab", f"{directory}/{count}")
                measurements[count, label] = measurement
                startup, epoch, total = map(
                    measurement.parse_value, ("startup_seconds", "epoch_seconds", "total_seconds")
                )
                memory = measurement.peak_memory_gib
                print(f"{count:8,} {label:<7} {startup:8.2f} s {epoch:7.3f} s {total:7.2f} s {memory:5.2f} GiB")

        small, large = measurements[image_count, "first"], measurements[10 * image_count, "first"]
        time_ratio = large.parse_value("total_seconds") / small.parse_value("total_seconds")
        memory_ratio = large.peak_memory_gib / small.peak_memory_gib
        print(f"10× the images: {time_ratio:.1f}× the time, {memory_ratio:.1f}× the memory.")

        peer = measure_script("images.py", "--train-torchvision", f"{directory}/{image_count}")
        peer_seconds = peer.parse_value("epoch_seconds")
        ratio = peer_seconds / measurements[image_count, "second"].parse_value("epoch_seconds")
        print(f"torchvision's ImageFolder with 2 workers: {peer_seconds:.2f} s per epoch, {ratio:.1f}× as long.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--train-mlplab", help=argparse.SUPPRESS)  # entry points for the subprocesses
    parser.add_argument("--train-torchvision", help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    if arguments.train_mlplab:
        train_with_mlplab(arguments.train_mlplab)
    elif arguments.train_torchvision:
        train_with_torchvision(arguments.train_torchvision)
    else:
        run_benchmark(arguments.images, arguments.photos)


if __name__ == "__main__":
    main()
