"""Models in and out of Hugging Face's folder format. Only this package knows family names."""
