import subprocess
import sys

SCRIPT = """
from tqdm import tqdm
from trainer_plugins.logs import logger

logger.info("before")
for _ in tqdm(range(1)):
    logger.info("during")
"""


def test_a_message_starts_its_own_line_beside_a_progress_bar():
    printed = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stderr.decode()
    assert printed.startswith("trainer-plugins: before")
    assert "trainer-plugins: during" in printed.splitlines()
