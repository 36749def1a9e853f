# nixpkgs' lib, also for a Nix without `builtins.readFileType`, such as Debian 12's.
(import <nixpkgs/lib>).extend (
  _: previous: {
    filesystem = previous.filesystem // {
      pathType = path: (builtins.readDir (dirOf path)).${baseNameOf path};
    };
  }
)
