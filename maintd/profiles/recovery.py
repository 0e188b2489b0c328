"""What salvage asks a profile."""


class Recovery:
    pass
