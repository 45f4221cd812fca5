//! Reads another process's memory without stopping it. Whatever comes back is untrusted.

use zerocopy::{FromBytes, IntoBytes};

use crate::model::Pid;

/// Implemented by a process, and in tests by plain bytes.
pub trait Memory {
    /// Returns how many bytes were read; reading stops at the first unmapped page.
    fn read_some(&self, address: u64, buffer: &mut [u8]) -> usize;

    fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.read_some(address, value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    /// The same kind of value from many places; none if any cannot be read.
    fn read_each<T: FromBytes + IntoBytes>(&self, addresses: &[u64]) -> Option<Vec<T>> {
        addresses.iter().map(|&address| self.read(address)).collect()
    }

    /// The zero-terminated string at `address`, cut at `max_bytes`.
    fn read_string(&self, address: u64, max_bytes: usize) -> Vec<u8> {
        let mut bytes = vec![0; max_bytes];
        let read_bytes = self.read_some(address, &mut bytes);
        bytes.truncate(bytes[..read_bytes].iter().position(|&byte| byte == 0).unwrap_or(read_bytes));
        bytes
    }
}

#[derive(Clone, Copy)]
pub struct ProcessMemory(pub Pid);

impl ProcessMemory {
    /// Fills `buffer` with an equal share from each address.
    fn gather(&self, addresses: &[u64], buffer: &mut [u8]) -> usize {
        let iov_len = buffer.len() / addresses.len();
        let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let remote: Vec<_> =
            addresses.iter().map(|&address| libc::iovec { iov_base: address as *mut _, iov_len }).collect();
        // SAFETY: the kernel writes only to `buffer`, and checks the remote ranges itself.
        let read_bytes = unsafe {
            libc::process_vm_readv(self.0 as i32, &local, 1, remote.as_ptr(), remote.len() as _, 0)
        };
        read_bytes.max(0) as usize
    }
}

impl Memory for ProcessMemory {
    fn read_some(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.gather(&[address], buffer)
    }

    fn read_each<T: FromBytes + IntoBytes>(&self, addresses: &[u64]) -> Option<Vec<T>> {
        const MOST_A_CALL: usize = libc::UIO_MAXIOV as usize;
        let mut values: Vec<T> = addresses.iter().map(|_| T::new_zeroed()).collect();
        for (addresses, values) in addresses.chunks(MOST_A_CALL).zip(values.chunks_mut(MOST_A_CALL)) {
            if self.gather(addresses, values.as_mut_bytes()) != size_of_val(values) {
                return None;
            }
        }
        Some(values)
    }
}
