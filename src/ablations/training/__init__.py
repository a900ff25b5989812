"""The LightningModule and its data, and how one job becomes one record."""
