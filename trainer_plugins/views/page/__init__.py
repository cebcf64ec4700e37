"""The data behind the Layers page, which the TensorBoard tab serves and the HTML file embeds."""
