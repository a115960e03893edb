name: Bug report
description: A wrong result, a crash, a hang or a slow call
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened, and what did you expect?
      description: Include the whole traceback, and any `FallbackWarning`.
    validations:
      required: true
  - type: textarea
    id: example
    attributes:
      label: A short program that shows it
      description: Keep the real shapes, dtypes and masks, as they decide which kernel runs.
      render: python
  - type: textarea
    id: check
    attributes:
      label: The report of `python -m tilemax check`
      description: >-
        Run it on the machine where the problem happens, and paste what it prints, even if it fails. The report names
        your device and the versions of JAX, the driver and ptxas.
    validations:
      required: true
  - type: textarea
    id: own-report
    attributes:
      label: The report for your own function
      description: >-
        For a wrong result, paste `print(tilemax.check(fn, *args))`. For a slow call, paste
        `print(tilemax.benchmark(fn, *args))`.
