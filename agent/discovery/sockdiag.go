package discovery

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// listener is a socket that waits for TCP connections or for datagrams.
type listener struct {
	port   uint16
	udp    bool
	inode  uint64
	cgroup uint64 // the id of the one that it was created in
}

// The layouts of <linux/inet_diag.h>.
type (
	diagRequest struct {
		Header           unix.NlMsghdr
		Family, Protocol uint8
		_                [2]byte
		States           uint32
		_                [48]byte
	}
	diagReply struct {
		_     [4]byte
		Port  [2]byte
		_     [62]byte
		Inode uint32
	}
)

const diagCgroupID = 21 // INET_DIAG_CGROUP_ID

// listenersBeside lists the listeners in a process's network namespace. Only sock_diag tells which
// cgroup a socket belongs to, and it skips the connections without looking at them.
func listenersBeside(pid int) ([]listener, error) {
	fd, err := diagSocketBeside(pid)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var all []listener
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		for _, request := range []diagRequest{
			{Family: family, Protocol: unix.IPPROTO_TCP, States: 1 << unix.BPF_TCP_LISTEN},
			{Family: family, Protocol: unix.IPPROTO_UDP, States: 1 << unix.BPF_TCP_CLOSE},
		} {
			found, err := dump(fd, request)
			// A kernel may lack IPv6, or the module for UDP.
			if err != nil && (!errors.Is(err, unix.ENOENT) || request.Family == unix.AF_INET && request.Protocol == unix.IPPROTO_TCP) {
				return nil, fmt.Errorf("list sockets with sock_diag: %w", err)
			}
			all = append(all, found...)
		}
	}
	return all, nil
}

func networkNamespace(pid int) string { return fmt.Sprintf("/proc/%d/ns/net", pid) }

func diagSocketBeside(pid int) (fd int, err error) {
	open := func() (int, error) {
		return unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	}
	ours, _ := os.Readlink("/proc/thread-self/ns/net")
	if theirs, _ := os.Readlink(networkNamespace(pid)); theirs == ours {
		return open()
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		var home *os.File
		if home, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return
		}
		defer home.Close()
		var away *os.File
		if away, err = os.Open(networkNamespace(pid)); err != nil {
			return
		}
		defer away.Close()
		if err = unix.Setns(int(away.Fd()), unix.CLONE_NEWNET); err != nil {
			err = fmt.Errorf("enter the network namespace of process %d, which needs CAP_SYS_ADMIN: %w", pid, err)
			return
		}
		fd, err = open()
		// A thread that stays locked ends with its goroutine.
		if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
	}()
	<-done
	return fd, err
}

func dump(fd int, request diagRequest) (found []listener, err error) {
	request.Header = unix.NlMsghdr{
		Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST | unix.NLM_F_DUMP,
	}
	buffer := make([]byte, 32<<10)
	size, _ := binary.Encode(buffer, binary.NativeEndian, request) // it fits
	if _, err := unix.Write(fd, buffer[:size]); err != nil {
		return nil, err
	}
	for {
		size, err := unix.Read(fd, buffer)
		if err != nil {
			return nil, err
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:size])
		if err != nil {
			return nil, err
		}
		for _, message := range messages {
			if message.Header.Type == unix.NLMSG_DONE || message.Header.Type == unix.NLMSG_ERROR {
				if code := int32(binary.NativeEndian.Uint32(message.Data)); code < 0 {
					return nil, unix.Errno(-code)
				}
				return found, nil
			}
			socket, err := parseListener(message.Data)
			if err != nil {
				return nil, err
			}
			socket.udp = request.Protocol == unix.IPPROTO_UDP
			found = append(found, socket)
		}
	}
}

func parseListener(data []byte) (listener, error) {
	var reply diagReply
	offset, err := binary.Decode(data, binary.NativeEndian, &reply)
	if err != nil {
		return listener{}, err
	}
	socket := listener{port: binary.BigEndian.Uint16(reply.Port[:]), inode: uint64(reply.Inode)}
	for offset+unix.SizeofNlAttr+8 <= len(data) {
		size, kind := binary.NativeEndian.Uint16(data[offset:]), binary.NativeEndian.Uint16(data[offset+2:])
		if kind == diagCgroupID {
			socket.cgroup = binary.NativeEndian.Uint64(data[offset+unix.SizeofNlAttr:])
		}
		offset += max(int(size)+3, unix.SizeofNlAttr) &^ 3
	}
	return socket, nil
}
