# Takes the place of nixpkgs. A package builds nothing, but as in nixpkgs it evaluates only if it
# is not marked as broken and all that it refers to evaluates.
{
  system,
  config ? { },
  overlays ? [ ],
}:
let
  lib = import ./lib.nix;

  force =
    value:
    if value ? outPath then
      builtins.seq value.outPath true
    else if lib.isAttrs value then
      force (lib.attrValues value)
    else if lib.isList value then
      lib.all force value
    else
      builtins.seq value true;

  package =
    arguments:
    let
      attributes = if lib.isFunction arguments then lib.fix arguments else arguments;
      name = attributes.pname or attributes.name;
      path =
        if attributes.meta.broken or false then
          throw "${name} is marked as broken"
        else
          builtins.seq (force (removeAttrs attributes [ "meta" "passthru" ])) "/stand-in/${name}";
    in
    attributes
    // attributes.passthru or { }
    // {
      type = "derivation";
      outPath = path;
      drvPath = path;
    };

  named = name: package { inherit name; };
  allNamed = names: lib.genAttrs names named;
  script = name: text: package { inherit name text; };
  fetch = arguments: package (arguments // { name = "source"; });

  # What the scope lacks becomes an empty package.
  callPackageIn =
    scope: file: given:
    let
      function = import file;
      found = lib.mapAttrs (name: _: scope.${name} or (named name)) (
        lib.filterAttrs (name: optional: !optional || scope ? ${name}) (lib.functionArgs function)
      );
    in
    lib.makeOverridable function (found // given);

  cudaPackagesFor =
    version:
    allNamed [ "cccl" "cuda_cudart" "libcublas" "libcusolver" "libcusparse" ]
    // {
      cuda_nvcc = lib.makeOverridable (_: named "cuda_nvcc") { };
      cudaAtLeast = lib.versionAtLeast version;
      cudaMajorMinorVersion = version;
      cudaMajorVersion = lib.versions.major version;
    };

  cudaReleases = lib.mapCartesianProduct ({ major, minor }: "${toString major}.${toString minor}") {
    major = [ 12 13 ];
    minor = lib.range 0 9;
  };

  pythonIn =
    pkgs:
    let
      own =
        self:
        allNamed [ "einops" "ninja" "pip" "pytest" ]
        // {
          inherit pkgs python;
          buildPythonPackage = package;
          callPackage = callPackageIn (pkgs // self);
          makePythonPath = lib.concatStringsSep ":";
        };
      python = named "python3" // {
        pythonVersion = "3.13";
        pkgs = lib.fix (lib.extends (lib.composeManyExtensions pkgs.pythonPackagesExtensions) own);
        withPackages =
          choose:
          package {
            name = "python3-env";
            paths = choose python.pkgs;
          }
          // { inherit (python) pkgs; };
      };
    in
    python;

  base =
    pkgs:
    lib.genAttrs' cudaReleases (version: {
      name = "cudaPackages_${lib.replaceStrings [ "." ] [ "_" ] version}";
      value = cudaPackagesFor version;
    })
    // {
      inherit config lib pkgs;
      callPackage = callPackageIn pkgs;
      fetchFromGitHub = fetch;
      fetchPypi = fetch;
      fetchurl = fetch;
      makeSetupHook = arguments: _: package arguments;
      mkShell = lib.makeOverridable (_: arguments: package (arguments // { name = "shell"; })) { };
      python3 = pythonIn pkgs;
      pythonPackagesExtensions = [ ];
      runCommand = name: arguments: text: package (arguments // { inherit name text; });
      stdenv = {
        inherit system;
        cc = named "gcc";
        hostPlatform = lib.systems.elaborate system;
        mkDerivation = package;
      };
      writeScriptBin = script;
      writeShellScriptBin = script;
    };

  # The builder's compilers, programs and torch need much of nixpkgs, and nothing of build.toml.
  simplifications =
    pkgs: previous:
    allNamed [ "cmakeNvccThreadsHook" "hash-kernel-hook" "kernel-builder" ]
    // {
      manylinux_2_28 = {
        inherit (pkgs) stdenv;
        cudaBackendStdenv = pkgs.stdenv;
      };
      pythonPackagesExtensions = previous.pythonPackagesExtensions ++ [
        (
          _: _:
          allNamed [ "kernels" "pythonRelaxWheelDepsHook" "pythonWheelDepsCheckHook" ]
          // {
            torch = named "torch" // {
              cxxdev = named "torch";
              cudaSupport = config.cudaSupport or false;
              rocmSupport = config.rocmSupport or false;
              xpuSupport = config.xpuSupport or false;
            };
          }
        )
      ];
    };
in
lib.fix (lib.extends (lib.composeManyExtensions (overlays ++ [ simplifications ])) base)
