"""The tool parser on long malformed replies: `python -m benchmarks.tool_parser`. Needs no GPU.

The longer reply is 16 times the shorter, so quadratic work would take 256 times as long.
"""

import time

from tests.minicpm3.parsers import awkward
from tests.minicpm3.parsers.chat import Chat
from vllm_loop_plugin.minicpm3.parsers.call_syntax import MAX_CHARS


def main() -> None:
    chat = Chat(reasoning_parser="minicpm3")
    print("| Reply | Short, ms | At the limit, ms | Ratio |\n|---|---|---|---|")
    for head, unit in awkward.REPLIES:
        times = []
        for size in (MAX_CHARS // 16, MAX_CHARS - 100):
            start = time.process_time()
            assert not awkward.parse_whole_and_streamed(chat, head, unit, size)
            times.append(1000 * (time.process_time() - start))
        reply = f"{head}{unit * 2}...".replace("|", "\\|")
        print(f"| `{reply}` | {times[0]:.0f} | {times[1]:.0f} | {times[1] / times[0]:.0f}x |")


if __name__ == "__main__":
    main()
