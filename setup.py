"""Puts safepad-run.pth into site-packages, which pyproject.toml has no setting for."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self):
        super().run()
        # An editable wheel leaves out the build folder, and holds only what is installed into it.
        install = self.get_finalized_command("install")
        root = install.install_lib if self.editable_mode else self.build_lib
        self.copy_file("src/safepad/cli/launch/safepad-run.pth", root)


setup(cmdclass={"build_py": BuildWithPth})
