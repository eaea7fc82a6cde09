"""The table of GPU vendors. To add one, subclass `gpus.vendor.Vendor`, and add a line here."""

# Each vendor's name, and the module that has its `VENDOR`. Earlier vendors are granted first.
VENDORS = {"NVIDIA": "gpuwrap.gpus.vendors.nvidia", "AMD": "gpuwrap.gpus.vendors.amd"}
