"""The reference sweep with scikit-learn: GridSearchCV of MLPClassifier, on one split, with no refit.

python benchmarks/peer_sklearn.py DATA_DIRECTORY LEARNING_RATES SEEDS
"""

import os
import sys
import warnings
from pathlib import Path

# Let OpenBLAS select its fastest kernel: an inherited override would slow scikit-learn down.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import numpy as np
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.neural_network import MLPClassifier

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    data_directory, learning_rates, seeds = sys.argv[1:]
    raw_directory = Path(data_directory, "MNIST", "raw")
    images = np.fromfile(raw_directory / "train-images-idx3-ubyte", np.uint8, offset=16).reshape(-1, 784)
    labels = np.fromfile(raw_directory / "train-labels-idx1-ubyte", np.uint8, offset=8)

    grid = {
        "learning_rate_init": [*map(float, learning_rates.split(","))],
        "random_state": [*map(int, seeds.split(","))],
    }
    model = MLPClassifier((256, 128), batch_size=128, max_iter=10, tol=0)
    search = GridSearchCV(model, grid, cv=ShuffleSplit(1, test_size=5000, random_state=0), n_jobs=2, refit=False)
    search.fit((images.astype(np.float32) / 255 - 0.1307) / 0.3081, labels)

    accuracies = search.cv_results_["mean_test_score"].reshape(len(grid["learning_rate_init"]), -1)
    print("val/acc", accuracies.mean(1).max())
