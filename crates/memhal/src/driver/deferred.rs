//! Values that a free queue drops, wherever they go out of scope.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use sync_wrapper::SyncWrapper;

use super::{FreeQueue, When};

/// A backend's value whose drop may block, and is therefore deferred.
pub(super) struct Deferred<T: Send + 'static> {
    frees: Arc<FreeQueue>,
    value: ManuallyDrop<T>,
}

impl<T: Send> Deferred<T> {
    pub(super) fn new(frees: &Arc<FreeQueue>, value: T) -> Self {
        Self { frees: Arc::clone(frees), value: ManuallyDrop::new(value) }
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        // SAFETY: the value is not used after its wrapper's drop.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        self.frees.push(Box::new(value), 0, None, When::Soon);
    }
}

/// The application's value that keeps adopted memory or an adopted stream alive.
///
/// Its destructor may block, panic or use memhal, so it runs apart from the driver's frees.
pub(crate) struct Owner {
    frees: Arc<FreeQueue>,
    value: Option<SyncWrapper<Box<dyn Send>>>,
}

impl Owner {
    pub(super) fn new(frees: &Arc<FreeQueue>, value: impl Send + 'static) -> Self {
        Self { frees: Arc::clone(frees), value: Some(SyncWrapper::new(Box::new(value))) }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.frees.push_owner(value.into_inner());
        }
    }
}
