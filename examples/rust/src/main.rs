//! A softmax on the CPU through the C ABI, and a call that the library refuses.
use std::{ffi::CStr, mem::size_of, ptr};

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, dead_code)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

/// In place, on a row-major tensor of those sizes.
fn softmax(values: &mut [f32], sizes: &[i64], axis: i32) -> Result<(), String> {
    assert_eq!(values.len() as i64, sizes.iter().product());
    let x = sys::gk_tensor {
        struct_size: size_of::<sys::gk_tensor>() as _,
        data: values.as_mut_ptr().cast(),
        dtype: sys::GK_FLOAT32 as _,
        device_type: sys::GK_CPU as _,
        rank: sizes.len() as _,
        sizes: sizes.as_ptr(),
        ..Default::default()
    };
    let args = sys::gk_softmax_args {
        struct_size: size_of::<sys::gk_softmax_args>() as _,
        x: &x,
        out: &x,
        axis,
        ..Default::default()
    };
    let check = |status| match status == sys::GK_OK as sys::gk_status {
        true => Ok(()),
        // SAFETY: the message is never null, and lasts until this thread's next failure.
        false => Err(unsafe { CStr::from_ptr(sys::gk_last_error()) }
            .to_string_lossy()
            .into_owned()),
    };
    let mut size = 0;
    // SAFETY: all that `args` points to outlives both calls, and a CPU call is over when it returns.
    check(unsafe { sys::gk_softmax_workspace_size(&args, ptr::null(), &mut size) })?;
    let mut workspace = vec![0u8; size as usize];
    let (memory, stream) = (workspace.as_mut_ptr().cast(), ptr::null_mut());
    check(unsafe { sys::gk_softmax(&args, ptr::null(), memory, size, stream) })
}

fn main() -> Result<(), String> {
    let mut values = [1.0f32, 3.0, 4.0, 4.0].map(f32::ln);
    softmax(&mut values, &[2, 2], -1)?;
    println!("{values:.3?}");
    println!("refused: {}", softmax(&mut values, &[2, 2], 2).unwrap_err());
    Ok(())
}
