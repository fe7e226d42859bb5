"""Ask a running `vllm serve` about an image: `python chat_with_image.py photo.jpg`."""

import argparse
import base64
import mimetypes
from pathlib import Path

from openai import OpenAI

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--question", default="What is in this image?")
    parser.add_argument("--url", default="http://localhost:8000/v1")
    parser.add_argument("--max-tokens", type=int, default=1024)
    args = parser.parse_args()

    kind, _ = mimetypes.guess_type(args.image)
    image_url = f"data:{kind};base64,{base64.b64encode(args.image.read_bytes()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": image_url}},
        {"type": "text", "text": args.question},
    ]
    client = OpenAI(base_url=args.url, api_key="none")
    for chunk in client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": content}],
        max_tokens=args.max_tokens,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()
