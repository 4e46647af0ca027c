"""`python train.py fit --config configs/NAME.yaml`, and `validate` and `test`: the same program as `hirom`."""

from hirom_torch.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
