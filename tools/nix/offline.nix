# The flake in <project> on the real <builder>, with stand-ins for the builder's own inputs.
let
  lib = import ./lib.nix;

  callFlake =
    path: inputs:
    lib.fix (
      self:
      (import (path + "/flake.nix")).outputs (inputs // { inherit self; })
      // {
        inherit inputs;
        outPath = path;
        shortRev = "0000000";
      }
    );

  systems = lib.genAttrs lib.systems.flakeExposed lib.id;

  kernel-builder = callFlake <builder> {
    flake-compat = { };
    flake-utils.lib = {
      system = systems;
      eachSystem =
        names: outputsFor:
        lib.foldl' lib.recursiveUpdate { } (
          map (system: lib.mapAttrs (_: output: { ${system} = output; }) (outputsFor system)) names
        );
    };
    nixpkgs = {
      inherit lib;
      outPath = toString ./stand-ins.nix;
      legacyPackages = lib.mapAttrs (system: _: import ./stand-ins.nix { inherit system; }) systems;
    };
    rust-overlay.overlays.default = _: _: { };
  };
in
callFlake <project> { inherit kernel-builder; }
