"""Measures of a model over a whole set of samples, such as F1 or the word error rate."""

METRICS = (
    *("accuracy", "f1", "macro-f1", "precision", "recall", "mcc", "roc-auc", "average-precision"),
    *("ndcg", "mrr", "pearson", "spearman", "rmse", "mae", "wer", "cer"),
)
