"""Pictures. Matplotlib loads only when one is drawn."""
