"""Loading: from a model's name and the load flags to a plan of where it goes in memory.

    name -> checkpoint -> model      description.py, with quantization.py for --quant
    devices                          devices.py
    placement on them                placement.py
    memory plan                      plan.py, which takes all of these steps in order

Only headers are read; a back end reads the weights afterwards. `multi_device.py` and `torchrun.py`
serve only a model that is divided among devices.
"""
