import re

from edgespec.errors import SetupError


def command_of(layout):
    """The bundle and the configuration that systemd would start."""
    text = "".join(path.read_text() for path in (layout.unit, layout.trial) if path.exists())
    *_, (bundle, config) = re.findall(
        r"^ExecStart=.*/bundles/(\w+)\b.* --config /(.*)$", text, re.M
    )
    return bundle, (layout.root / config).read_bytes()


class StandIn:
    """For the running systemd. It serves whatever the unit names when it is restarted."""

    def __init__(self, layout):
        self.layout, self.serving, self.refused, self.stops = layout, None, None, 0
        self.fell_back_to = None

    def create_user(self, layout):
        assert layout.sysusers.exists()

    def restart(self):
        bundle, _ = command_of(self.layout)
        assert list((self.layout.caches / bundle).glob("edgespec/builds/*/*/build.json"))
        if bundle == self.refused:
            raise SetupError("It did not start; see the journal.")
        self.serving = bundle

    def stop(self):
        self.serving, self.stops = None, self.stops + 1

    def reload(self):
        pass

    def backend(self):
        return self.fell_back_to

    def is_active(self):
        return self.serving is not None
