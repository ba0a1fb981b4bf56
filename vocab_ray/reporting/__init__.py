"""Results as sentences, figures, HTML reports and model cards."""
