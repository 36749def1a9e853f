"""One build of the package: its commands, its binaries and its folder in the Hub's format."""

import json
import platform
import sysconfig
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from . import templates
from .capabilities import capabilities_for, gencode
from .families import PARTIAL, family_of, refusing_entry_points
from .files import digests, fingerprint, write_file
from .manifest import PACKAGE, Manifest, Section, ToolError
from .objects import ObjectCache, Unit
from .toolchain import Toolchain, find_torch, run

OPTIMIZE = ["-std=c++20", "-O3", "-DNDEBUG"]
PYTHON_ABI = "-DPy_LIMITED_API=0x03090000"


class Variant:
    def __init__(
        self,
        manifest: Manifest,
        toolchain: Toolchain,
        debug: bool = False,
        left_out: Sequence[str] = (),
    ) -> None:
        self.manifest, self.toolchain, self.debug = manifest, toolchain, debug
        self.backend, self.left_out = toolchain.backend, list(left_out)
        self.objects = ObjectCache(manifest.root, manifest.root / ".cache" / "objects")

        major, minor = manifest.stable_abi(self.backend)
        compute = "cu{}{}".format(*toolchain.cuda.version) if toolchain.cuda else "cpu"
        self.name = f"torch-stable-abi{major}{minor}-{compute}-{platform.machine()}-linux"
        self._scratch = Path(".cache", "variants", self.name)
        self._refusals = self._scratch / "left_out.cpp"

        self.core: list[Unit] = []
        self._binding_sources: list[tuple[str, Section]] = []
        for section in manifest.sections(self.backend):
            for source in section.files:
                if not (manifest.root / source).is_file():
                    raise ToolError(f"build.toml lists {source}, which does not exist")
                if family_of(source) in left_out:
                    continue
                if source.endswith(".cu"):
                    self.core.append(self._cuda_unit(source, section))
                elif source.endswith(".cpp") and source.startswith("torch-ext/"):
                    self._binding_sources.append((source, section))
                elif source.endswith(".cpp"):
                    self.core.append(self._host_unit(source, section))
        if left_out:
            self.core.append(self._host_unit(str(self._refusals), manifest.sections("cpu")[-1]))
        self._package = manifest.package_files()

    @cached_property
    def binding(self) -> list[Unit]:
        """Found at first use, so that the core compiles where there is no torch."""
        return [self._binding_unit(source, section) for source, section in self._binding_sources]

    @cached_property
    def id(self) -> str:
        return f"_{PACKAGE}_{self.backend}_{self._fingerprint()}"

    def compile(self, jobs: int) -> None:
        root = self.manifest.root
        # The id is in a header that only the binding includes, so the core's objects outlive it.
        header = templates.fill(templates.REGISTRATION_HEADER, self.id)
        write_file(root / self._scratch / "registration.h", header)
        if self.left_out:
            write_file(root / self._refusals, refusing_entry_points(self.left_out, root))
        self.objects.update(self.core + self.binding, jobs)

    def hub_files(self) -> dict[str, bytes]:
        """The contents of build/<name>/."""
        files = {
            **self._package,
            **self.extension_file(),
            "_ops.py": templates.fill(templates.OPS_MODULE, self.id),
            f"{PACKAGE}/__init__.py": templates.fill(templates.NESTED_PACKAGE, self.id),
        }
        if self.left_out:
            files[PARTIAL] = " ".join(self.left_out).encode() + b"\n"
        return {**files, "metadata.json": self._metadata(files)}

    def extension_file(self) -> dict[str, bytes]:
        # libstdc++ comes first, or we would bind to the parts of it that this torch exports.
        flags = ["-lstdc++", f"-L{find_torch() / 'lib'}"]
        flags += ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-Wl,--as-needed"]
        if cuda := self.toolchain.cuda:
            flags.append(str(cuda.library(f"libcudart.so.{cuda.version[0]}")))
        binary = self._link("extension.so", self.core + self.binding, "PyInit_*", flags)
        return {f"{self.id}.abi3.so": binary}

    def c_library_files(self) -> dict[str, bytes]:
        """What gemm-kernels/CMakeLists.txt installs, from the objects that are here already."""
        name, config = f"lib{PACKAGE}.so", f"{PACKAGE}-config.cmake"
        flags = [f"-Wl,-soname,{name}", "-Wl,--no-undefined"]
        if cuda := self.toolchain.cuda:
            flags += [str(cuda.library("libcudart_static.a")), "-lrt"]
        core = self.manifest.root / "gemm-kernels"
        headers = sorted((core / "include").rglob("*.h"))
        return {
            **{str(path.relative_to(core)): path.read_bytes() for path in headers},
            f"lib/{name}": self._link(name, self.core, "gk_*", flags),
            f"lib/cmake/{PACKAGE}/{config}": (core / "cmake" / config).read_bytes(),
        }

    def _fingerprint(self) -> str:
        """Covers all that shapes the variant, and no path of the machine."""
        root = self.manifest.root
        names = ["build.toml", *self.manifest.files(self.backend)]
        tools = sorted(Path(__file__).parent / name for name in ("templates.py", "variant.py"))
        contents = [path.read_bytes() for path in [*(root / name for name in names), *tools]]
        versions = [unit.versions for unit in self.binding]
        settings = self.debug, self._all_capabilities(), self.left_out
        return fingerprint(contents, self._package, versions, settings)

    def _capabilities(self, section: Section) -> list[str]:
        cuda = self.toolchain.cuda
        return capabilities_for(section.capabilities, cuda.version) if cuda else []

    def _all_capabilities(self) -> list[str]:
        built = {unit.source for unit in self.core}
        sections = [each for each in self.manifest.sections(self.backend) if built & {*each.files}]
        return sorted({one for section in sections for one in self._capabilities(section)})

    def _common_flags(self, section: Section) -> list[str]:
        defines = ["-DCUDA_KERNEL", "-DUSE_CUDA=1"] if self.toolchain.cuda else ["-DCPU_KERNEL"]
        return [*OPTIMIZE, *defines, *(f"-I{folder}" for folder in section.includes)]

    def _host_unit(self, source: str, section: Section) -> Unit:
        command = [self.toolchain.cxx, *self._common_flags(section), *section.cxx_flags]
        # The same objects make the C library, so the linker decides what each binary exports.
        command = [flag for flag in command if flag != "-DGK_API="]
        command += ["-fPIC", "-Wall", "-Wextra", "-Wno-unknown-pragmas"]
        if cuda := self.toolchain.cuda:
            command += ["-idirafter", str(cuda.home / "include")]
            command += ["-DGK_DEBUG"] if self.debug and section.capabilities else []
        return Unit(source, command, self.toolchain.banner)

    def _binding_unit(self, source: str, section: Section) -> Unit:
        host, torch = self._host_unit(source, section), find_torch()
        major, minor = self.manifest.stable_abi(self.backend)
        command = [*host.command, PYTHON_ABI, f"-I{self._scratch}"]
        command += [f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#018x}"]
        command += ["-isystem", str(torch / "include"), "-isystem", sysconfig.get_path("include")]
        command += [f"-ffile-prefix-map={torch}=torch"]
        return Unit(source, command, host.versions + (torch / "version.py").read_text())

    def _cuda_unit(self, source: str, section: Section) -> Unit:
        assert self.toolchain.cuda
        command = [self.toolchain.cuda.nvcc, "-ccbin", self.toolchain.cxx]
        command += [*self._common_flags(section), *section.cuda_flags]
        command += [*map(gencode, self._capabilities(section)), "-Xcompiler=-fPIC", "-Xptxas=-v"]
        command += ["-DGK_DEBUG"] if self.debug else []
        # Left alone, nvcc names anonymous namespaces after the absolute path and a random number.
        command += [f"-X{stage}=--orig_src_path_name={source}" for stage in ("cudafe", "cicc")]
        if self.toolchain.cuda.version >= (13, 0):
            command.append(f"--frandom-seed={source}")
        return Unit(source, command, self.toolchain.banner)

    def _link(self, name: str, units: list[Unit], exports: str, flags: list[str]) -> bytes:
        root = self.manifest.root
        output, script = self._scratch / name, self._scratch / f"{name}.map"
        write_file(root / script, f"{{ global: {exports}; local: *; }};\n".encode())
        command = [
            self.toolchain.cxx,
            "-shared",
            "-o",
            str(output),
            *([] if self.debug else ["-s"]),
        ]
        command += [str(self.objects.path(unit)) for unit in units]
        run([*command, f"-Wl,--version-script={script}", *flags, "-pthread", "-ldl"], root)
        return (root / output).read_bytes()

    def _metadata(self, files: dict[str, bytes]) -> bytes:
        backend: dict[str, object] = {"type": self.backend}
        if archs := self._all_capabilities():
            backend["archs"] = archs
        metadata = {
            **{key: self.manifest.general[key] for key in ("name", "version", "license")},
            "id": self.id,
            "python-depends": self.manifest.python_depends(self.backend),
            "backend": backend,
            "digest": {"algorithm": "sha256", "files": digests(files)},
        }
        return json.dumps(metadata, indent=2).encode() + b"\n"
