"""The Layers tab of TensorBoard."""

from typing import Any

from tensorboard.plugins import base_plugin


class LayersPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "layers"

    def get_plugin_apps(self) -> dict[str, Any]:
        return {}

    def is_active(self) -> bool:
        return False
