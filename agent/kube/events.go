package kube

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"time"
)

// eventGap is the least time between two events of a node.
const eventGap = 100 * time.Millisecond

func (p *pod) untold() bool { return p.complaint != "" && p.complaint != p.told }

// tell sends each pod's complaint to the API server once, until ctx ends.
func (n *Node) tell(ctx context.Context) {
	for retry := backoff(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-n.untold:
		}
		var failure error
		for about, complaint := range n.complaints() {
			err := n.sendEvent(ctx, about, complaint)
			if ctx.Err() != nil {
				return
			}
			if failure = cmp.Or(failure, err); err == nil {
				n.markTold(about, complaint)
			}
			time.Sleep(eventGap)
		}
		if n.report(&n.eventErr, failure); failure == nil {
			retry = 0
		} else if !retry.wait(ctx) {
			return
		}
	}
}

func (n *Node) complaints() map[reference]string {
	n.mu.Lock()
	defer n.mu.Unlock()
	untold := map[reference]string{}
	for _, p := range n.pods {
		if p.untold() {
			untold[p.reference] = p.complaint
		}
	}
	return untold
}

func (n *Node) markTold(about reference, complaint string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if p := n.pods[about.UID]; p != nil {
		p.told = complaint
	}
}

func (n *Node) sendEvent(ctx context.Context, about reference, message string) error {
	type fields = map[string]any
	now := time.Now().UTC().Format(time.RFC3339)
	event, err := json.Marshal(fields{
		// With this name the server refuses a repeat, also from an agent that has been restarted.
		"metadata":       fields{"name": fmt.Sprintf("tailor.%.16x", sha256.Sum256([]byte(about.UID+message)))},
		"involvedObject": fields{"apiVersion": "v1", "kind": "Pod", "namespace": about.Namespace, "name": about.Name, "uid": about.UID},
		"source":         fields{"component": "tailor", "host": n.settings.Name},
		"type":           "Warning", "reason": "TailorRefused", "message": message,
		"count": 1, "firstTimestamp": now, "lastTimestamp": now,
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	reply, err := n.client.send(ctx, http.MethodPost, "/api/v1/namespaces/"+about.Namespace+"/events", nil, event)
	switch {
	case refused(err, http.StatusConflict):
		return nil
	case err != nil:
		return err
	}
	return reply.Close()
}
