//! Generates the bindings with the `bindgen` program, and links the library in GEMM_KERNELS_PREFIX.
use std::{env, process::Command};

fn main() {
    let prefix = env::var("GEMM_KERNELS_PREFIX").expect("set GEMM_KERNELS_PREFIX to the C library");
    let bindings = format!("{}/bindings.rs", env::var("OUT_DIR").unwrap());
    let status = Command::new("bindgen")
        .args([&format!("{prefix}/include/gemm_kernels.h"), "-o", &bindings])
        .args([
            "--with-derive-default",
            "--no-layout-tests",
            "--no-doc-comments",
        ])
        .args(["--allowlist-function", "gk_.*", "--allowlist-var", "GK_.*"])
        .status()
        .expect("bindgen must be on PATH");
    assert!(status.success(), "bindgen failed");
    println!("cargo:rerun-if-env-changed=GEMM_KERNELS_PREFIX");
    println!("cargo:rerun-if-changed={prefix}/include");
    println!("cargo:rustc-link-search={prefix}/lib");
    println!("cargo:rustc-link-lib=gemm_kernels");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{prefix}/lib");
}
