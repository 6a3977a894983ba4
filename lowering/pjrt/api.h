// Our declarations of the part of PJRT's C interface, version 0.115, that the plugin serves.
//
// Each function takes one struct, and its place in the table is that struct's kSlot. A struct here
// ends with the last field that we use. tools/check_pjrt_header.py compares every slot, offset and
// size with the published header, by these names.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_aclnn::pjrt {

constexpr int kMajorVersion = 0, kMinorVersion = 115;
constexpr int kSlotCount = 138;

// The objects that JAX holds only by pointer. A device is also its own description.
struct Status;
struct Event;
struct Client;
class Device;
struct MemorySpace;
class Array;
struct Executable;

enum Code : int {
  kCancelled = 1,
  kInvalidArgument = 3,
  kNotFound = 5,
  kAlreadyExists = 6,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13,
};

enum ElementType : int { kF32 = 11 };  // array.cc lists them all.
enum ValueType : int { kString = 0, kInt64 = 1, kInt64List = 2, kFloat = 3, kBool = 4 };
enum Extension_Type : int { kProfiler = 1, kCrossHostTransfers = 12 };

struct Extension_Base {
  size_t struct_size;
  Extension_Type type;
  Extension_Base* next;
};

// An older JAX passes some structs shorter, so a late field may be written only if it fits.
struct Head {
  size_t struct_size;
  void* extension_start;
};

struct NamedValue {
  Head head;
  const char* name;
  size_t name_size;
  ValueType type;
  const void* string_value;  // Or, in its place, a number.
  size_t value_size;
};
struct Program {
  Head head;
  char* code;
  size_t code_size;
  const char* format;
  size_t format_size;
};
struct LogicalDeviceIds {
  int replica;
  int partition;
};
struct Buffer_MemoryLayout_Tiled {
  Head head;
  const int64_t* minor_to_major;
  size_t minor_to_major_size;
  const int64_t* tile_dims;
  const size_t* tile_dim_sizes;
  size_t num_tiles;
};
struct Buffer_MemoryLayout {
  Head head;
  Buffer_MemoryLayout_Tiled tiled;
  int type;
};
struct ExecuteOptions {
  Head head;
  void* send_callbacks;
  void* recv_callbacks;
  size_t num_send_ops;
  size_t num_recv_ops;
  int launch_id;
  const int64_t* non_donatable_input_indices;
  size_t num_non_donatable_input_indices;
};

using Callback = void (*)(Status* error, void* user_arg);
using Deleter = void (*)(void* object);
using ValueDeleter = void (*)(char* value);
using CallbackError = Status* (*)(Code code, const char* message, size_t message_size);

struct KeyValuePutCallback_Args {
  Head head;
  const char* key;
  size_t key_size;
  const char* value;
  size_t value_size;
  const CallbackError* callback_error;
  void* user_arg;
};
struct KeyValueTryGetCallback_Args {
  Head head;
  const char* key;
  size_t key_size;
  const CallbackError* callback_error;
  void* user_arg;
  char* value;
  size_t value_size;
  ValueDeleter value_deleter_callback;
};
using KeyValuePut = Status* (*)(KeyValuePutCallback_Args* arguments);
using KeyValueTryGet = Status* (*)(KeyValueTryGetCallback_Args* arguments);

struct Error_Destroy {
  static constexpr int kSlot = 0;
  Head head;
  Status* error;
};
struct Error_Message {
  static constexpr int kSlot = 1;
  Head head;
  const Status* error;
  const char* message;
  size_t message_size;
};
struct Error_GetCode {
  static constexpr int kSlot = 2;
  Head head;
  const Status* error;
  Code code;
};
struct Error_ForEachPayload {
  static constexpr int kSlot = 132;
  Head head;
  const Status* error;
};
struct Plugin_Initialize {
  static constexpr int kSlot = 3;
  Head head;
};
struct Plugin_Attributes {
  static constexpr int kSlot = 4;
  Head head;
  const NamedValue* attributes;
  size_t num_attributes;
};
struct Event_Destroy {
  static constexpr int kSlot = 5;
  Head head;
  Event* event;
};
struct Event_IsReady {
  static constexpr int kSlot = 6;
  Head head;
  Event* event;
  bool is_ready;
};
struct Event_Error {
  static constexpr int kSlot = 7;
  Head head;
  Event* event;
};
struct Event_Await {
  static constexpr int kSlot = 8;
  Head head;
  Event* event;
};
struct Event_OnReady {
  static constexpr int kSlot = 9;
  Head head;
  Event* event;
  Callback callback;
  void* user_arg;
};
struct Client_Create {
  static constexpr int kSlot = 10;
  Head head;
  const NamedValue* create_options;
  size_t num_options;
  void* kv_get_callback;
  void* kv_get_user_arg;
  KeyValuePut kv_put_callback;
  void* kv_put_user_arg;
  Client* client;
  KeyValueTryGet kv_try_get_callback;
  void* kv_try_get_user_arg;
};
struct Client_UpdateGlobalProcessInfo {
  static constexpr int kSlot = 113;
  Head head;
};
struct Client_Destroy {
  static constexpr int kSlot = 11;
  Head head;
  Client* client;
};
struct Client_PlatformName {
  static constexpr int kSlot = 12;
  Head head;
  Client* client;
  const char* platform_name;
  size_t platform_name_size;
};
struct Client_ProcessIndex {
  static constexpr int kSlot = 13;
  Head head;
  Client* client;
  int process_index;
};
struct Client_PlatformVersion {
  static constexpr int kSlot = 14;
  Head head;
  Client* client;
  const char* platform_version;
  size_t platform_version_size;
};
struct Client_Devices {
  static constexpr int kSlot = 15;
  Head head;
  Client* client;
  Device* const* devices;
  size_t num_devices;
};
struct Client_AddressableDevices {
  static constexpr int kSlot = 16;
  Head head;
  Client* client;
  Device* const* addressable_devices;
  size_t num_addressable_devices;
};
struct Client_LookupDevice {
  static constexpr int kSlot = 17;
  Head head;
  Client* client;
  int id;
  Device* device;
};
struct Client_LookupAddressableDevice {
  static constexpr int kSlot = 18;
  Head head;
  Client* client;
  int local_hardware_id;
  Device* addressable_device;
};
struct Client_AddressableMemories {
  static constexpr int kSlot = 19;
  Head head;
  Client* client;
  MemorySpace* const* addressable_memories;
  size_t num_addressable_memories;
};
struct Client_Compile {
  static constexpr int kSlot = 20;
  Head head;
  Client* client;
  const Program* program;
  const char* compile_options;
  size_t compile_options_size;
  Executable* executable;
};
struct Client_BufferFromHostBuffer {
  static constexpr int kSlot = 22;
  Head head;
  Client* client;
  const void* data;
  ElementType type;
  const int64_t* dims;
  size_t num_dims;
  const int64_t* byte_strides;
  size_t num_byte_strides;
  int host_buffer_semantics;
  Device* device;
  MemorySpace* memory;
  Buffer_MemoryLayout* device_layout;
  Event* done_with_host_buffer;
  Array* buffer;
};
struct DeviceDescription_Id {
  static constexpr int kSlot = 23;
  Head head;
  Device* device_description;
  int id;
};
struct DeviceDescription_ProcessIndex {
  static constexpr int kSlot = 24;
  Head head;
  Device* device_description;
  int process_index;
};
struct DeviceDescription_Attributes {
  static constexpr int kSlot = 25;
  Head head;
  Device* device_description;
  size_t num_attributes;
  const NamedValue* attributes;
};
struct DeviceDescription_Kind {
  static constexpr int kSlot = 26;
  Head head;
  Device* device_description;
  const char* device_kind;
  size_t device_kind_size;
};
struct DeviceDescription_DebugString {
  static constexpr int kSlot = 27;
  Head head;
  Device* device_description;
  const char* debug_string;
  size_t debug_string_size;
};
struct DeviceDescription_ToString {
  static constexpr int kSlot = 28;
  Head head;
  Device* device_description;
  const char* to_string;
  size_t to_string_size;
};
struct Device_GetDescription {
  static constexpr int kSlot = 29;
  Head head;
  Device* device;
  Device* device_description;
};
struct Device_IsAddressable {
  static constexpr int kSlot = 30;
  Head head;
  Device* device;
  bool is_addressable;
};
struct Device_LocalHardwareId {
  static constexpr int kSlot = 31;
  Head head;
  Device* device;
  int local_hardware_id;
};
struct Device_AddressableMemories {
  static constexpr int kSlot = 32;
  Head head;
  Device* device;
  MemorySpace* const* memories;
  size_t num_memories;
};
struct Device_DefaultMemory {
  static constexpr int kSlot = 33;
  Head head;
  Device* device;
  MemorySpace* memory;
};
struct Device_MemoryStats {
  static constexpr int kSlot = 34;
  Head head;
  Device* device;
  int64_t bytes_in_use;
  int64_t peak_bytes_in_use;
  bool peak_bytes_in_use_is_set;
  int64_t num_allocs;
  bool num_allocs_is_set;
  int64_t largest_alloc_size;
  bool largest_alloc_size_is_set;
  int64_t bytes_limit;
  bool bytes_limit_is_set;
  int64_t bytes_reserved;
  bool bytes_reserved_is_set;
  int64_t peak_bytes_reserved;
  bool peak_bytes_reserved_is_set;
  int64_t bytes_reservable_limit;
  bool bytes_reservable_limit_is_set;
  int64_t largest_free_block_bytes;
  bool largest_free_block_bytes_is_set;
  int64_t pool_bytes;
  bool pool_bytes_is_set;
};
struct Device_GetAttributes {
  static constexpr int kSlot = 128;
  Head head;
  Device* device;
  const NamedValue* attributes;
  size_t num_attributes;
  void* device_attributes;
  Deleter attributes_deleter;
};
struct Memory_Id {
  static constexpr int kSlot = 35;
  Head head;
  MemorySpace* memory;
  int id;
};
struct Memory_Kind {
  static constexpr int kSlot = 36;
  Head head;
  MemorySpace* memory;
  const char* kind;
  size_t kind_size;
};
struct Memory_Kind_Id {
  static constexpr int kSlot = 97;
  Head head;
  MemorySpace* memory;
  int kind_id;
};
struct Memory_DebugString {
  static constexpr int kSlot = 37;
  Head head;
  MemorySpace* memory;
  const char* debug_string;
  size_t debug_string_size;
};
struct Memory_ToString {
  static constexpr int kSlot = 38;
  Head head;
  MemorySpace* memory;
  const char* to_string;
  size_t to_string_size;
};
struct Memory_AddressableByDevices {
  static constexpr int kSlot = 39;
  Head head;
  MemorySpace* memory;
  Device* const* devices;
  size_t num_devices;
};
struct Executable_Destroy {
  static constexpr int kSlot = 40;
  Head head;
  Executable* executable;
};
struct Executable_Name {
  static constexpr int kSlot = 41;
  Head head;
  Executable* executable;
  const char* executable_name;
  size_t executable_name_size;
};
struct Executable_NumReplicas {
  static constexpr int kSlot = 42;
  Head head;
  Executable* executable;
  size_t num_replicas;
};
struct Executable_NumPartitions {
  static constexpr int kSlot = 43;
  Head head;
  Executable* executable;
  size_t num_partitions;
};
struct Executable_NumOutputs {
  static constexpr int kSlot = 44;
  Head head;
  Executable* executable;
  size_t num_outputs;
};
struct Executable_SizeOfGeneratedCodeInBytes {
  static constexpr int kSlot = 45;
  Head head;
  Executable* executable;
  int64_t size_in_bytes;
};
struct Executable_GetCostAnalysis {
  static constexpr int kSlot = 46;
  Head head;
  Executable* executable;
  size_t num_properties;
  const NamedValue* properties;
};
struct Executable_GetCompiledMemoryStats {
  static constexpr int kSlot = 96;
  Head head;
  Executable* executable;
  int64_t generated_code_size_in_bytes;
  int64_t argument_size_in_bytes;
  int64_t output_size_in_bytes;
  int64_t alias_size_in_bytes;
  int64_t temp_size_in_bytes;
  int64_t host_generated_code_size_in_bytes;
  int64_t host_argument_size_in_bytes;
  int64_t host_output_size_in_bytes;
  int64_t host_alias_size_in_bytes;
  int64_t host_temp_size_in_bytes;
  int64_t peak_memory_in_bytes;
};
struct Executable_OutputMemoryKinds {
  static constexpr int kSlot = 47;
  Head head;
  Executable* executable;
  size_t num_outputs;
  const char* const* memory_kinds;
  const size_t* memory_kind_sizes;
};
struct Executable_OptimizedProgram {
  static constexpr int kSlot = 48;
  Head head;
  Executable* executable;
  Program* program;
};
struct Executable_Serialize {
  static constexpr int kSlot = 49;
  Head head;
  const Executable* executable;
  const char* serialized_bytes;
  size_t serialized_bytes_size;
  void* serialized_executable;
  Deleter serialized_executable_deleter;
};
struct Executable_DeserializeAndLoad {
  static constexpr int kSlot = 56;
  Head head;
  Client* client;
  const char* serialized_executable;
  size_t serialized_executable_size;
  Executable* loaded_executable;
  const char* overridden_serialized_compile_options;
  size_t overridden_serialized_compile_options_size;
};
struct Executable_OutputElementTypes {
  static constexpr int kSlot = 90;
  Head head;
  Executable* executable;
  const ElementType* output_types;
  size_t num_output_types;
};
struct Executable_OutputDimensions {
  static constexpr int kSlot = 91;
  Head head;
  Executable* executable;
  size_t num_outputs;
  const int64_t* dims;
  const size_t* dim_sizes;
};
struct Executable_Fingerprint {
  static constexpr int kSlot = 94;
  Head head;
  Executable* executable;
  const char* executable_fingerprint;
  size_t executable_fingerprint_size;
};
struct LoadedExecutable_Destroy {
  static constexpr int kSlot = 50;
  Head head;
  Executable* executable;
};
struct LoadedExecutable_GetExecutable {
  static constexpr int kSlot = 51;
  Head head;
  Executable* loaded_executable;
  Executable* executable;
};
struct LoadedExecutable_AddressableDevices {
  static constexpr int kSlot = 52;
  Head head;
  Executable* executable;
  Device* const* addressable_devices;
  size_t num_addressable_devices;
};
struct LoadedExecutable_Execute {
  static constexpr int kSlot = 55;
  Head head;
  Executable* executable;
  ExecuteOptions* options;
  Array* const* const* argument_lists;
  size_t num_devices;
  size_t num_args;
  Array** const* output_lists;
  Event** device_complete_events;
  Device* execute_device;
};
struct LoadedExecutable_GetDeviceAssignment {
  static constexpr int kSlot = 117;
  Head head;
  Executable* executable;
  const char* serialized_bytes;
  size_t serialized_bytes_size;
  void* serialized_device_assignment;
  Deleter serialized_device_assignment_deleter;
};
struct LoadedExecutable_AddressableDeviceLogicalIds {
  static constexpr int kSlot = 130;
  Head head;
  Executable* executable;
  const LogicalDeviceIds* addressable_device_logical_ids;
  size_t num_addressable_device_logical_ids;
};
struct Buffer_Destroy {
  static constexpr int kSlot = 58;
  Head head;
  Array* buffer;
};
struct Buffer_ElementType {
  static constexpr int kSlot = 59;
  Head head;
  Array* buffer;
  ElementType type;
};
struct Buffer_Dimensions {
  static constexpr int kSlot = 60;
  Head head;
  Array* buffer;
  const int64_t* dims;
  size_t num_dims;
};
struct Buffer_UnpaddedDimensions {
  static constexpr int kSlot = 61;
  Head head;
  Array* buffer;
  const int64_t* unpadded_dims;
  size_t num_dims;
};
struct Buffer_DynamicDimensionIndices {
  static constexpr int kSlot = 62;
  Head head;
  Array* buffer;
  const size_t* dynamic_dim_indices;
  size_t num_dynamic_dims;
};
struct Buffer_OnDeviceSizeInBytes {
  static constexpr int kSlot = 64;
  Head head;
  Array* buffer;
  size_t on_device_size_in_bytes;
};
struct Buffer_Device {
  static constexpr int kSlot = 65;
  Head head;
  Array* buffer;
  Device* device;
};
struct Buffer_Memory {
  static constexpr int kSlot = 66;
  Head head;
  Array* buffer;
  MemorySpace* memory;
};
struct Buffer_Delete {
  static constexpr int kSlot = 67;
  Head head;
  Array* buffer;
};
struct Buffer_IsDeleted {
  static constexpr int kSlot = 68;
  Head head;
  Array* buffer;
  bool is_deleted;
};
struct Buffer_ToHostBuffer {
  static constexpr int kSlot = 70;
  Head head;
  Array* src;
  Buffer_MemoryLayout* host_layout;
  void* dst;
  size_t dst_size;
  Event* event;
};
struct Buffer_IsOnCpu {
  static constexpr int kSlot = 71;
  Head head;
  Array* buffer;
  bool is_on_cpu;
};
struct Buffer_ReadyEvent {
  static constexpr int kSlot = 72;
  Head head;
  Array* buffer;
  Event* event;
};
struct Buffer_UnsafePointer {
  static constexpr int kSlot = 73;
  Head head;
  Array* buffer;
  uintptr_t buffer_pointer;
};
struct Buffer_IncreaseExternalReferenceCount {
  static constexpr int kSlot = 74;
  Head head;
  Array* buffer;
};
struct Buffer_CopyToMemory {
  static constexpr int kSlot = 92;
  Head head;
  Array* buffer;
  MemorySpace* dst_memory;
  Array* dst_buffer;
};

}  // namespace jax_aclnn::pjrt
