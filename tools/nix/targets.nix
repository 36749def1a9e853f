# Evaluates every Linux package and shell of a kernel's flake, and returns the packages' names.
flake:
with builtins;
let
  namesIn =
    path: set:
    concatMap (
      name:
      let
        value = set.${name};
        here = path ++ [ name ];
      in
      # The last trace before an error names the target that failed.
      trace (concatStringsSep "." here) (
        if value ? drvPath then
          seq value.drvPath [ here ]
        else if isList value then
          [ ]
        else
          namesIn here value
      )
    ) (attrNames set);

  targetsOf =
    system:
    let
      # `pkgs` holds all of nixpkgs.
      packages = namesIn [ "packages" system ] (removeAttrs flake.packages.${system} [ "pkgs" ]);
      shells = namesIn [ "devShells" system ] flake.devShells.${system};
    in
    seq packages (seq shells (map (path: concatStringsSep "." (tail (tail path))) packages));

  # Only the builder's Rust part checks the edition, and not before a build has started.
  builder = toString flake.inputs.kernel-builder.outPath;
  configs = map (crate: "${builder}/${crate}/src/config/mod.rs") (attrNames (readDir builder));
  editionsIn = file: filter isList (split "CURRENT_EDITION: usize = ([0-9]+)" (readFile file));
in
{
  editions = map (match: fromJSON (head match)) (concatMap editionsIn (filter pathExists configs));
  targets = {
    aarch64-linux = targetsOf "aarch64-linux";
    x86_64-linux = targetsOf "x86_64-linux";
  };
}
