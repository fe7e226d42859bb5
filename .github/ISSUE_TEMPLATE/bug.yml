name: Bug report
description: A model does not start, answers wrongly or runs slowly.
labels: [bug]
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what you expected
      description: >-
        For a wrong answer, say whether it stays with
        --additional-config '{"vllm_loop_plugin": {"kernels": "reference"}}'.
    validations:
      required: true
  - type: textarea
    id: command
    attributes:
      label: The command, and the log from its start
      description: Remove API keys and tokens.
      render: shell
    validations:
      required: true
  - type: textarea
    id: versions
    attributes:
      label: The output of `vllm-loop doctor --json`
      render: json
    validations:
      required: true
  - type: textarea
    id: model
    attributes:
      label: The output of `vllm-loop inspect MODEL`
      render: text
