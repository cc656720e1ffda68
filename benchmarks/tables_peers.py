"""CatBoost, LightGBM and RealMLP, trained on the rows, columns and splits that mlplab reads from a table.

Each peer is fitted on the training rows with one thread, with early stopping on the validation rows.
They are not dependencies of mlplab: pip install catboost lightgbm pytabkit
"""

import importlib
import time
import warnings

import numpy as np
import pandas as pd
from sklearn import metrics

from mlplab.readers.table.encoding import expand_parts

EARLY_STOPPING_ROUNDS = 100


def build_frame(data):
    """Return a TableDataModule's inputs, parsed but not scaled. Dates are expanded to mlplab's calendar features."""
    loaded, _, options, _ = data.read_labeled_rows()
    kinds = {column["name"]: column["kind"] for column in data.schema["reading"]["columns"]}
    columns = []
    for name, values in options.parse({name: loaded[name] for name in kinds}, kinds, loaded.rows, fit=True).items():
        if kinds[name] in ("category", "text"):
            columns.append(pd.Categorical(values.codes))
        else:
            columns += [series for _, series in expand_parts(kinds[name], values)]
    return pd.DataFrame({f"column{index}": column for index, column in enumerate(columns)})


def compute_error(predictions, targets):
    """Return RMSE for regression, 1 - AUROC for binary classification, and log loss for multiclass classification."""
    if predictions.ndim == 1:
        return metrics.root_mean_squared_error(targets, predictions)
    if predictions.shape[1] == 2:
        return 1 - metrics.roc_auc_score(targets, predictions[:, 1])
    return -np.log(predictions[np.arange(len(targets)), targets].clip(1e-15)).mean()


def fit_catboost(train, val, is_classification):
    from catboost import CatBoostClassifier, CatBoostRegressor

    model_class = CatBoostClassifier if is_classification else CatBoostRegressor
    model = model_class(
        thread_count=1, early_stopping_rounds=EARLY_STOPPING_ROUNDS, verbose=False, allow_writing_files=False
    )
    return model.fit(*train, cat_features=list(train[0].select_dtypes("category")), eval_set=val)


def fit_lightgbm(train, val, is_classification):
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    model_class = LGBMClassifier if is_classification else LGBMRegressor
    model = model_class(n_estimators=5000, learning_rate=0.05, n_jobs=1, verbose=-1)
    return model.fit(*train, eval_set=[val], callbacks=[early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)])


def fit_realmlp(train, val, is_classification):
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    options = {"device": "cpu", "n_threads": 1, "random_state": 0, "verbosity": 0}
    if is_classification:  # the settings that RealMLP's authors recommend for AUROC and log loss
        return RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **options).fit(*train, *val)
    return RealMLP_TD_Regressor(**options).fit(*train, *val)


PEERS = {"catboost": fit_catboost, "lightgbm": fit_lightgbm, "realmlp": fit_realmlp}
PEER_PACKAGES = {"catboost": "catboost", "lightgbm": "lightgbm", "realmlp": "pytabkit"}


def impute_missing_values(frame, train_rows):
    """Replace missing numbers with the training median and add indicator columns, because RealMLP rejects NaN."""
    numeric = frame.select_dtypes("number")
    indicators = numeric.loc[:, numeric.isna().any()].isna().astype(float).add_suffix("_missing")
    return pd.concat([frame.fillna(numeric.iloc[train_rows].median().fillna(0)), indicators], axis=1)


def fit_peer(name, frame, examples):
    """Fit the peer `name`, and return a function that maps row indices to its predictions."""
    rows, targets, is_classification = examples.rows, examples.targets.numpy(), bool(examples.classes)
    if name == "realmlp":
        frame = impute_missing_values(frame, rows["train"])

    train, val = ((frame.iloc[rows[split]], targets[rows[split]]) for split in ("train", "val"))
    model = PEERS[name](train, val, is_classification)
    predict = model.predict_proba if is_classification else model.predict
    return lambda indices: predict(frame.iloc[indices])


def evaluate_peer(name, data):
    """Return the validation error, the test error and the CPU seconds, which exclude imports and reading the file."""
    importlib.import_module(PEER_PACKAGES[name])
    frame, rows, targets = build_frame(data), data.examples.rows, data.examples.targets.numpy()

    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        predict = fit_peer(name, frame, data.examples)
    errors = {split: float(compute_error(predict(rows[split]), targets[rows[split]])) for split in ("val", "test")}
    return errors | {"seconds": time.process_time() - start}
