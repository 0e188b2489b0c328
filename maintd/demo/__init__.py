"""The whole story on a sample store, with no Hermes and no configuration."""
